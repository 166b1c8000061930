"""Runs the real .cu files on the CPU, by building them with g++ against an emulation of hardware.cuh."""

import ctypes
import subprocess
import tempfile
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastrbm_kernels.job import Card
from fastrbm_kernels.routes.cuda import loader

CARDS = {
    card.capability: card
    for card in (
        Card(80, 108, 166912),
        Card(89, 128, 101376),
        Card(90, 132, 232448),
        Card(100, 148, 232448),
        Card(120, 170, 101376),
    )
}

_ENTRY = """
extern "C" const char* launch(int blocks, int shared_bytes, unsigned seed, int count, void** arguments, int* sizes) {
  return emulate(%s, blocks, shared_bytes, seed, count, arguments, sizes);
}
"""
# A fortified longjmp refuses to change stacks.
_FLAGS = ("--std=c++20", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE")


@cache
def _built(kernel: loader.Kernel) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library, header = f"{folder}/kernel.so", Path(__file__).with_name("hardware.h")
        command = ["g++", *kernel.options, *_FLAGS, "-include", str(header), "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=kernel.source + _ENTRY % kernel.name, text=True, check=True)
        built = ctypes.CDLL(library)
    built.launch.restype = ctypes.c_char_p
    return built


def submit(
    kernel: loader.Kernel, blocks: int, shared_bytes: int, arguments: tuple[np.generic, ...], device: int = -1
) -> None:
    """Stands in for `loader.submit`, on CPU tensors. The order in which warps run differs with the arguments."""
    values = [np.array(argument) for argument in arguments]
    addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
    sizes = (ctypes.c_int * len(values))(*(value.itemsize for value in values))
    seed = zlib.crc32(b"".join(value.tobytes() for value in values if value.dtype != np.uint64))
    if failure := _built(kernel).launch(blocks, shared_bytes, ctypes.c_uint(seed), len(values), addresses, sizes):
        raise RuntimeError(failure.decode())


class Traffic(NamedTuple):
    arrivals: int  # of a block at a barrier
    copied_bytes: int  # from global to shared memory
    packed_bytes: int  # rounded to 16 bits, which the training kernels do only to write to global memory


def last_traffic(kernel: loader.Kernel) -> Traffic:
    return Traffic(*(ctypes.c_long * len(Traffic._fields)).in_dll(_built(kernel), "traffic"))
