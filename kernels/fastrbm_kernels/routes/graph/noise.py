"""The package's random stream, as thresholds that a unit's sum must pass to turn it on."""

from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from fastrbm_kernels.mixed import Mixed
from fastrbm_kernels.reference.random import philox_uniforms
from fastrbm_kernels.routes.graph.operands import padded, padded_width

# Thresholds for several sweeps are made in one launch, up to this many.
_VALUES_AT_ONCE = 2**21

# PyTorch's jiterator compiles this with the NVRTC that it ships, so it needs no C compiler. It gives all tensors one
# type, so each int64 carries the floats of two neighbouring units.
SOURCE = """
template <typename T> T fastrbm_thresholds(T seed, T draw, T chain, T unit_pair, T biases) {
  typedef unsigned long long wide;
  unsigned a = (chain >> 4) * 8 + (chain & 7), b = unit_pair, c = draw, d = wide(draw) >> 32;
  unsigned low_key = seed, high_key = wide(seed) >> 32;
  for (int turn = 0; turn < 10; ++turn) {
    const wide first = wide(a) * 0xD2511F53u, second = wide(c) * 0xCD9E8D57u;
    a = unsigned(second >> 32) ^ b ^ low_key;
    b = unsigned(second);
    c = unsigned(first >> 32) ^ d ^ high_key;
    d = unsigned(first);
    low_key += 0x9E3779B9u;
    high_key += 0xBB67AE85u;
  }
  wide pair = 0;
  for (int half = 0; half < 2; ++half) {
    const unsigned bits = chain & 8 ? (half ? d : c) : (half ? b : a);
    const float uniform = ((bits >> 9) + 0.5f) * (1.0f / 8388608);
    const float bias = __uint_as_float(unsigned(wide(biases) >> 32 * half));
    pair |= wide(__float_as_uint(logf(uniform / (1 - uniform)) - bias)) << 32 * half;
  }
  return T(pair);
}
"""


@cache
def _kernel() -> Callable[..., Tensor]:
    return torch.cuda.jiterator._create_jit_fn(SOURCE)


def in_one_kernel(seed: Tensor, draws: Tensor, chains: Tensor, bias: Tensor) -> Tensor:
    unit_pairs = torch.arange(len(bias) // 2, device=bias.device)
    is_aligned = bias.data_ptr() % 8 == 0 and bias.storage_offset() % 2 == 0
    biases = (bias if is_aligned else bias.clone()).view(torch.int64)
    pairs = _kernel()(seed, draws[:, None, None], chains[:, None], unit_pairs, biases)
    return pairs.contiguous().view(torch.float32)


def in_plain_pytorch(seed: Tensor, draws: Tensor, chains: Tensor, bias: Tensor) -> Tensor:
    return philox_uniforms(seed, draws[:, None, None], chains, len(bias)).logit_().sub_(bias)


# From a seed, draw numbers, chain numbers and a padded bias: logit(uniform) - bias, as (draws, chains, units).
Thresholds = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def every_other_draw(
    thresholds: Thresholds, rng: Tensor, first: int, count: int, chains: Tensor, bias: Tensor
) -> Iterator[Tensor]:
    """One layer's thresholds for `count` sweeps, whose first is `first` draws on from `rng`."""
    at_once = max(_VALUES_AT_ONCE // max(len(chains) * len(bias), 1), 1)
    for start in range(0, count, at_once):
        offsets = torch.arange(first + 2 * start, first + 2 * min(start + at_once, count), 2, device=rng.device)
        yield from thresholds(rng[0], rng[1] + offsets, chains, bias).unbind()


def draw(sums: Tensor, thresholds: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.gt(sums, thresholds, out=torch.empty_like(sums, dtype=dtype))


def threshold_bias(units: Mixed | None, bias: Tensor) -> Tensor:
    """What a visible layer's thresholds are made with. Mixed units have one for each column, which holds no bias."""
    return bias if units is None else bias.new_zeros(padded_width(units.columns))


def draw_visible(units: Mixed | None, sums: Tensor, thresholds: Tensor, bias: Tensor, dtype: torch.dtype) -> Tensor:
    """`thresholds` are made with the `threshold_bias` of this bias."""
    if units is None:
        return draw(sums, thresholds, dtype)
    uniforms = thresholds[:, : units.columns].sigmoid().clamp_(2**-24, 1 - 2**-24)
    return padded(units.quantiles((sums + bias)[:, : units.width], uniforms).to(dtype))
