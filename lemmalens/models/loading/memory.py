"""Refuse a model that will not fit, before its memory is taken."""

from contextlib import suppress
from pathlib import Path

import psutil

from lemmalens.core.errors import LemmaLensError

# Four bytes a weight, held twice while a copy is compared with its source.
_BYTES_PER_WEIGHT = 8


def available_bytes() -> int:
    available = psutil.virtual_memory().available
    # psutil sees the host's memory, of which a container may use less.
    with suppress(OSError, ValueError):
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(available)


def require_room(weights: int) -> None:
    needed, available = _BYTES_PER_WEIGHT * weights, available_bytes()
    if needed > available:
        raise LemmaLensError(
            f"This model has {weights:,} weights and needs {needed / 1e9:,.1f} GB to load, but {available / 1e9:,.1f} "
            "GB is free; use a smaller model or a machine with more memory."
        )
