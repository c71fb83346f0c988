"""What a folder holds: one model, or the checkpoints of a training run."""

import re
from pathlib import Path

from lemmalens.core.errors import LemmaLensError
from lemmalens.models.checkpoints import CONFIG_FILE, is_checkpoint
from lemmalens.models.loading.weight_files import SUFFIXES

# Trainers keep these beside the weights.
_NOT_WEIGHTS = re.compile(r"optim|scheduler|scaler|rng_state|training_args|^(train|val|test)\.bin$")


def is_huggingface(folder: Path) -> bool:
    config = folder / CONFIG_FILE
    named_as_theirs = any(folder.glob("model*.safetensors*")) or any(folder.glob("pytorch_model*"))
    return config.is_file() and not is_checkpoint(folder) and named_as_theirs and b'"model_type"' in config.read_bytes()


def is_model(folder: Path) -> bool:
    return is_checkpoint(folder) or is_huggingface(folder)


def checkpoints_in(folder: Path) -> list[Path]:
    """Weight files and model folders directly inside, or inside `checkpoints`, by the number in their names."""
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError as error:
        raise LemmaLensError(f"Cannot read {folder}: {error.strerror}.") from error
    files = [entry for entry in entries if entry.suffix in SUFFIXES and not _NOT_WEIGHTS.search(entry.name)]
    found = [entry for entry in entries if (is_model(entry) if entry.is_dir() else entry in files)]
    if not found and (folder / "checkpoints").is_dir():
        return checkpoints_in(folder / "checkpoints")
    return sorted(found, key=lambda entry: (step_in_name(entry) is None, step_in_name(entry) or 0, entry.name))


def step_in_name(path: Path) -> int | None:
    """The number after "step" or "iter" if there is one, and otherwise the last in the name."""
    name = path.name if path.is_dir() else path.stem
    numbers = re.findall(r"(?:step|iter)[-_=]?(\d+)", name) or re.findall(r"\d+", name)
    return int(numbers[-1]) if numbers else None
