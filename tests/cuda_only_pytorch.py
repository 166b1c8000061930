"""CPU versions of the two parts of PyTorch that the graph route needs and that exist only for CUDA."""

import ctypes
import subprocess
import tempfile
from functools import cache

import torch

_ELEMENTWISE = """
#include <math.h>
#include <string.h>
static float __uint_as_float(unsigned bits) { float value; memcpy(&value, &bits, 4); return value; }
static unsigned __float_as_uint(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits; }
%s
extern "C" void run(long long count, const long long* in, long long* out) {
  for (long long i = 0; i < count; ++i, in += 5) out[i] = fastrbm_thresholds(in[0], in[1], in[2], in[3], in[4]);
}
"""


@cache
def add_products_with_fp32_sums():
    """torch.mm(..., out_dtype=...). The library must stay alive, which the cache sees to."""
    library = torch.library.Library("aten", "IMPL")
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm.dtype", "CPU"):
        library.impl("mm.dtype", lambda left, right, dtype: left.to(dtype) @ right.to(dtype), "CPU")
    return library


@cache
def _built(source):
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-O1", "-shared", "-fPIC", "-x", "c++", "-", "-o", f"{folder}/elementwise.so"]
        subprocess.run(command, input=_ELEMENTWISE % source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/elementwise.so").run


def run_jiterator_source(source, *tensors):
    """The graph route's jiterator function, built by g++, over the broadcast tensors."""
    assert len(tensors) == 5 and all(tensor.dtype == torch.int64 for tensor in tensors)
    inputs = torch.stack(torch.broadcast_tensors(*tensors), dim=-1).contiguous()
    outputs = torch.empty(inputs.shape[:-1], dtype=torch.int64)
    _built(source)(ctypes.c_longlong(outputs.numel()), *(ctypes.c_void_p(t.data_ptr()) for t in (inputs, outputs)))
    return outputs
