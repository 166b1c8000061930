"""Keeps PyTorch's products in fp32, whatever the calling program has set."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    backends: Any = torch.backends
    settings = [(products, products.fp32_precision) for products in (backends.cuda.matmul, backends.mkldnn.matmul)]
    lowered = [(products, before) for products, before in settings if before in ("tf32", "bf16")]
    casting = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    for products, _ in lowered:
        products.fp32_precision = "ieee"
    for kind in casting:
        torch.set_autocast_enabled(kind, False)
    try:
        with torch.no_grad():
            yield
    finally:
        for products, before in lowered:
            products.fp32_precision = before
        for kind in casting:
            torch.set_autocast_enabled(kind, True)
