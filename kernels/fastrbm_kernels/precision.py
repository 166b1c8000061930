"""Keeps PyTorch's sums in fp32, whatever the calling program has set."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


def _hold_products_to_fp32(restore: ExitStack) -> None:
    backends: Any = torch.backends
    settings = [(products, products.fp32_precision) for products in (backends.cuda.matmul, backends.mkldnn.matmul)]
    if not any(before in ("tf32", "bf16") for _, before in settings):
        return
    for products, before in settings:
        restore.callback(setattr, products, "fp32_precision", before)
    # PyTorch has an older switch for the same thing, and parts of it raise while the two disagree.
    older = "highest"
    with suppress(RuntimeError):  # they disagree already
        older = torch.get_float32_matmul_precision()
    if older != "highest":
        restore.callback(torch.set_float32_matmul_precision, older)
        torch.set_float32_matmul_precision("highest")
    for products, _ in settings:
        products.fp32_precision = "ieee"


@contextmanager
def full_precision() -> Iterator[None]:
    """Also turns autocast and gradients off."""
    with ExitStack() as restore, torch.no_grad():
        _hold_products_to_fp32(restore)
        if torch.backends.cuda.matmul.allow_fp16_accumulation:
            restore.callback(setattr, torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
            torch.backends.cuda.matmul.allow_fp16_accumulation = False
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                restore.callback(torch.set_autocast_enabled, kind, True)
                torch.set_autocast_enabled(kind, False)
        yield
