"""The devices that `--device` takes."""

import torch

from lemmalens.core.errors import LemmaLensError, require_choice


def checked_device(name: str) -> torch.device:
    """cpu, cuda, cuda:N or mps, if this machine has it."""
    kind, colon, index = str(name).partition(":")
    require_choice("device", kind, ("cpu", "cuda", "mps"))
    counts = {"cpu": lambda: 1, "cuda": torch.cuda.device_count, "mps": lambda: int(torch.backends.mps.is_available())}
    if (colon and not index.isdecimal()) or int(index or 0) >= counts[kind]():
        raise LemmaLensError(f"This machine's torch has no device {name}; use --device cpu.")
    return torch.device(name)
