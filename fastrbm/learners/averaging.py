"""A running average of the parameters, weighted towards the latest.

Chains cross between modes only when the parameters push them, so the modes' shares swing about their right values,
and a decaying rate freezes them wherever they happen to be. The average lands between the swings.
"""

from collections.abc import Iterator

# Step t counts as t ** (POWER - 1), so the last fifth of a run has five sixths of the weight.
POWER = 8


def _stride(step: int) -> int:
    """A power of two. Looks are rare enough not to cut launches short, and frequent enough to average well."""
    return 1 << max(min((step >> 5).bit_length(), 4), (step >> 10).bit_length())


def stretches(first: int, last: int, start: int, end: int) -> Iterator[tuple[int, float]]:
    """Cuts steps `first` to `last` of a run from `start` to `end` at each look at the parameters.

    Yields where each stretch stops, and the share of the average that the parameters take there, if any.
    """
    while first < last:
        previous = first - first % _stride(first)
        look = min(previous + _stride(first), end)
        first = min(look, last)
        yield first, 1 - (max(previous, start) / look) ** POWER if first == look else 0.0
