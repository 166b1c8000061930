"""Where compiled kernels and the outcomes of trials are kept."""

import hashlib
import os
from functools import cache
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("FASTRBM_CACHE") or platformdirs.user_cache_dir("fastrbm"))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


@cache
def source_digest() -> str:
    """What was kept for a kernel does not hold once it is edited, whatever the version number says."""
    files = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".cu", ".cuh"))
    return digest(*(path.read_bytes() for path in files))
