"""How Numba compiles the kernels, and what the processor that it compiles for can do."""

import platform
import shutil
from collections.abc import Callable
from pickle import UnpicklingError
from typing import Any

import numba
import numpy as np
from numba.core.codegen import get_host_cpu_features

from fastrbm_kernels.cache import cache_folder, source_digest

_FEATURES = (get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES).split(",")
HAS_AVX512 = "+avx512f" in _FEATURES
HAS_BF16 = HAS_AVX512 and "+avx512bf16" in _FEATURES
HAS_FP16 = "+f16c" in _FEATURES or platform.machine().lower() in ("arm64", "aarch64")

# Kernels allocate nothing. Without reference counts, threads that share an array do not fight over its cache line.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True, "boundscheck": False}

# Casts. Kernels pass constants through them too, or Numba would compile the callee again for each one.
int64: Callable[[Any], int] = np.int64  # type: ignore[assignment]
boolean: Callable[[Any], bool] = np.bool_  # type: ignore[assignment]

# For a function that only kernels call.
helper: Callable[[Callable[..., Any]], Any] = numba.njit(no_cpython_wrapper=True, **_OPTIONS)


class Kernel:
    """A function that Python calls. It is compiled at its first call, and kept on disk if that can be done."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.uncached = numba.njit(function, nogil=True, **_OPTIONS)
        # Numba notices edits only to the function's own file, so each version of the source gets a folder.
        self.folder = cache_folder() / f"numba-{source_digest()}"
        users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(self.folder)
        try:
            self.compiled = numba.njit(function, nogil=True, cache=True, **_OPTIONS)
        except RuntimeError:  # no folder can be written
            self.compiled = self.uncached
        finally:
            numba.config.CACHE_DIR = users_folder

    def __call__(self, *arguments: Any) -> None:
        try:
            self.compiled(*arguments)
        except (OSError, EOFError, UnpicklingError):  # the cache is damaged, or the disk is full
            shutil.rmtree(self.folder, ignore_errors=True)
            self.compiled = self.uncached
            self.compiled(*arguments)
