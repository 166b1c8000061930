"""Counter-based draws: a unit's random number depends only on (seed, draw number, chain, unit)."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from fastrbm_kernels.units import Sampler

_WORD = 0xFFFFFFFF


def philox(key: Tensor | int, counter: list[Tensor]) -> list[Tensor]:
    """Philox4x32-10 on 32-bit words held in int64."""
    a, b, c, d = counter
    low_key, high_key = key & _WORD, key >> 32 & _WORD
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57  # int64 wraps, which keeps all 64 bits of each product
        a, b = (second >> 32 & _WORD) ^ b ^ low_key, second & _WORD
        c, d = (first >> 32 & _WORD) ^ d ^ high_key, first & _WORD
        low_key, high_key = (low_key + 0x9E3779B9) & _WORD, (high_key + 0xBB67AE85) & _WORD
    return [a, b, c, d]


def philox_uniforms(seed: Tensor | int, draw: Tensor | int, chains: Tensor, units: int) -> Tensor:
    """The float32 uniforms of the chains with these numbers, shaped (chains, units).

    One call of Philox gives chains {c, c + 8} by units {2j, 2j + 1}, as a tensor core holds them.
    """
    chain = chains[:, None]
    unit_pair = torch.arange((units + 1) // 2, device=chains.device)
    draw = draw + torch.zeros_like(chain)
    a, b, c, d = philox(seed, [chain // 16 * 8 + chain % 8, unit_pair, draw & _WORD, draw >> 32 & _WORD])
    upper = chain % 16 >= 8
    bits = torch.stack([torch.where(upper, c, a), torch.where(upper, d, b)], dim=-1).flatten(-2)[..., :units]
    return ((bits >> 9).float() + 0.5) * 2.0**-23


class Stream(Sampler, Protocol):
    """Draws one layer after another, starting from `rng` = (seed, draw number)."""

    def close(self) -> None:
        """Writes the next draw number to `rng`."""


# Takes `rng` and the number of the first chain.
StreamType = Callable[[Tensor, int], Stream]


class PhiloxStream:
    """The stream of every route."""

    def __init__(self, rng: Tensor, first_chain: int = 0) -> None:
        self.rng, self.first_chain = rng, first_chain
        self.seed, self.draw = rng.tolist()

    def uniforms(self, chains: int, units: int) -> Tensor:
        numbers = self.first_chain + torch.arange(chains, device=self.rng.device)
        self.draw += 1
        return philox_uniforms(self.seed, self.draw - 1, numbers, units)

    def sample(self, probabilities: Tensor) -> Tensor:
        return (self.uniforms(*probabilities.shape) < probabilities).to(probabilities.dtype)

    def invert(self, quantiles: Callable[[Tensor], Tensor], chains: int, columns: int) -> Tensor:
        return quantiles(self.uniforms(chains, columns))

    def close(self) -> None:
        self.rng[1] = self.draw
