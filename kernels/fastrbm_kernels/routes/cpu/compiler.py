"""How Numba compiles the kernels, and what the processor that it compiles for can do."""

import platform
import shutil
from collections.abc import Callable
from contextlib import suppress
from pickle import UnpicklingError
from typing import Any

import numba
import numpy as np
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock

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


def _with_settings(action: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """Numba's settings are global, and its lock keeps them from reaching any other program's functions."""

    def run(*arguments: Any, **keywords: Any) -> Any:
        with global_compiler_lock:
            before = {name: getattr(numba.config, name) for name in settings}
            vars(numba.config).update(settings)
            try:
                return action(*arguments, **keywords)
            finally:
                vars(numba.config).update(before)

    return run


class Kernel:
    """A function that Python calls. It is compiled at its first call, and kept on disk if that can be done.

    One that `has_plain_loops` leaves the vectors to LLVM. The others run as fast with less of its time.
    """

    def __init__(self, function: Callable[..., None], has_plain_loops: bool = False) -> None:
        options = {**_OPTIONS, "nogil": True, "fastmath": {"reassoc"} if has_plain_loops else False}
        self.compiled = self.uncached = numba.njit(function, **options)
        # Numba notices edits only to the function's own file, so each version of the source gets a folder.
        self.folder = cache_folder() / f"numba-{source_digest()}"
        with suppress(RuntimeError):  # no folder can be written
            self.compiled = _with_settings(numba.njit, CACHE_DIR=str(self.folder))(function, cache=True, **options)
        for dispatcher in () if has_plain_loops else {self.compiled, self.uncached}:
            dispatcher.compile = _with_settings(dispatcher.compile, OPT=1, LOOP_VECTORIZE=False)

    def __call__(self, *arguments: Any) -> None:
        try:
            self.compiled(*arguments)
        except (OSError, EOFError, UnpicklingError):  # the cache is damaged, or the disk is full
            shutil.rmtree(self.folder, ignore_errors=True)
            self.compiled = self.uncached
            self.compiled(*arguments)
