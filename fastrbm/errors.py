"""The exceptions and warnings that are fastrbm's own, and the checks of settings that raise ValueError."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from fastrbm_kernels.errors import RouteWarning as RouteWarning


class TrainingWarning(UserWarning):
    """A fit finished, but the model or the data need a look."""


class LikelihoodWarning(UserWarning):
    """The forward and reverse estimates of log Z disagree."""


class UnseenValueWarning(UserWarning):
    """A cell holds a value that its column did not have in training, so it counts as missing."""


class DivergenceError(FloatingPointError, RuntimeError):
    """Training turned non-finite. The model keeps its last good parameters."""


class TooLargeError(MemoryError, ValueError):
    """The job cannot fit on the device."""


def check_count(name: str, value: object, auto: bool = False) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool) and 1 <= int(value) < 2**31
    if not whole and not (auto and is_auto(value)):
        raise ValueError(
            f"{name} must be a whole number from 1 to 2**31 - 1{' or ' + repr('auto') if auto else ''}; got {value!r}."
        )


def check_number(name: str, value: object, interval: str = "(-inf, inf)", auto: bool = False) -> None:
    """`interval` is written as in mathematics, such as "(0, 1]"."""
    if auto and is_auto(value):
        return
    low, high = map(float, interval[1:-1].split(","))
    number = float(value) if isinstance(value, Real) else math.nan
    if not (low < number < high or (number == low and interval[0] == "[") or (number == high and interval[-1] == "]")):
        raise ValueError(
            f"{name} must be a number in {interval}{' or ' + repr('auto') if auto else ''}; got {value!r}."
        )


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"
