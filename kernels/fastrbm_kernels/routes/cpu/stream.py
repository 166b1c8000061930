"""The CPU's random stream."""

import numpy as np
import torch
from torch import Tensor

# 2^128 over the golden ratio: jumps by a power of two would leave successive draws correlated.
_DRAW_STRIDE = 0x9E3779B97F4A7C15F39CC0605CEDC835
# Noise is made this many values at a time, so that it never leaves the cache.
_CACHED_VALUES = 2**16


class HostStream:
    """Faster here than Philox. Unlike PyTorch's generator it can jump, so ranks and resumed runs draw alike."""

    def __init__(self, rng: Tensor, first_chain: int = 0) -> None:
        self.rng, self.first_chain = rng, first_chain
        seed, self.draw = rng.tolist()
        self.generator = np.random.PCG64DXSM(seed % 2**64)
        self.position = 0

    def sample(self, probabilities: Tensor) -> Tensor:
        count = probabilities.numel()
        start = self.draw * _DRAW_STRIDE + self.first_chain * probabilities.shape[1] // 2
        self.generator.advance((start - self.position) % 2**128)
        self.position = start + (count + 1) // 2
        self.draw += 1
        flat = probabilities.view(-1)
        for part in flat.split(_CACHED_VALUES) if count > _CACHED_VALUES else (flat,):
            size = part.shape[0]
            noise = self.generator.random_raw((size + 1) // 2).view(np.int32)[:size].astype(np.float32)
            part.add_(torch.from_numpy(noise), alpha=2.0**-32).gt_(0.5)
        return probabilities

    def close(self) -> None:
        self.rng[1] = self.draw
