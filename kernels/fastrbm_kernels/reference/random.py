"""Counter-based draws: a unit's random number depends only on (seed, draw number, chain, unit)."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
# 2^128 over the golden ratio: jumps by a power of two would leave successive draws correlated.
_DRAW_STRIDE = 0x9E3779B97F4A7C15F39CC0605CEDC835
# Noise is made this many values at a time, so that it never leaves the cache.
_CACHED_VALUES = 2**16


def philox(key: int, counter: list[Tensor]) -> list[Tensor]:
    """Philox4x32-10 on 32-bit words held in int64."""
    a, b, c, d = counter
    low_key, high_key = key & _WORD, key >> 32 & _WORD
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57  # int64 wraps, which keeps all 64 bits of each product
        a, b = (second >> 32 & _WORD) ^ b ^ low_key, second & _WORD
        c, d = (first >> 32 & _WORD) ^ d ^ high_key, first & _WORD
        low_key, high_key = (low_key + 0x9E3779B9) & _WORD, (high_key + 0xBB67AE85) & _WORD
    return [a, b, c, d]


def philox_uniforms(seed: int, draw: int, first_chain: int, like: Tensor) -> Tensor:
    """The kernels' uniforms: one call gives chains {c, c + 8} by units {2j, 2j + 1}, as a tensor core holds them."""
    chain = torch.arange(first_chain, first_chain + len(like), device=like.device)[:, None]
    unit = torch.arange(like.shape[1], device=like.device)[None, :]
    counter = [chain // 16 * 8 + chain % 8, unit // 2, chain.new_tensor(draw & _WORD), chain.new_tensor(draw >> 32)]
    words = torch.stack(philox(seed, list(torch.broadcast_tensors(*counter))))
    bits = words.gather(0, (chain // 8 % 2 * 2 + unit % 2)[None])[0]
    return ((bits >> 9).to(like.dtype) + 0.5) * 2.0**-23


class PhiloxStream:
    """Draws layers exactly as the kernels do, and keeps `rng` = (seed, draw number) up to date."""

    def __init__(self, rng: Tensor, first_chain: int = 0) -> None:
        self.rng, self.first_chain = rng, first_chain
        self.seed, self.draw = rng.tolist()

    def sample(self, probabilities: Tensor) -> Tensor:
        """States of 0 and 1. `probabilities` may be overwritten."""
        states = self._sample(probabilities)
        self.draw += 1
        return states

    def _sample(self, probabilities: Tensor) -> Tensor:
        return probabilities.gt_(philox_uniforms(self.seed, self.draw, self.first_chain, probabilities))

    def close(self) -> None:
        self.rng[1] = self.draw


class HostStream(PhiloxStream):
    """The CPU's faster stream. Unlike PyTorch's generator it can jump, so ranks and resumed runs draw alike."""

    def __init__(self, rng: Tensor, first_chain: int = 0) -> None:
        super().__init__(rng, first_chain)
        self.generator, self.position = np.random.PCG64DXSM(self.seed % 2**64), 0

    def _sample(self, probabilities: Tensor) -> Tensor:
        count = probabilities.numel()
        words = (count + 1) // 2
        start = self.draw * _DRAW_STRIDE + self.first_chain * probabilities.shape[1] // 2
        self.generator.advance((start - self.position) % 2**128)
        self.position = start + words
        flat = probabilities.view(-1)
        for part in flat.split(_CACHED_VALUES) if count > _CACHED_VALUES else (flat,):
            size = part.shape[0]
            noise = self.generator.random_raw((size + 1) // 2).view(np.int32)[:size].astype(np.float32)
            part.add_(torch.from_numpy(noise), alpha=2.0**-32).gt_(0.5)
        return probabilities


StreamType = Callable[[Tensor, int], PhiloxStream]
