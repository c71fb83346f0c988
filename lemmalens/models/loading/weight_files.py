"""Read a torch or safetensors file as data. No object in it is ever built, and no code run."""

import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lemmalens.core.errors import LemmaLensError
from lemmalens.models.loading.memory import require_room

SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
_STATE_KEYS = ("model", "model_state_dict", "state_dict", "model_state", "net")
_CONFIG_KEYS = ("model_args", "cfg", "model_config", "config", "hyper_parameters")
_STEP_KEYS = ("iter_num", "train_step", "global_step", "step")
# Added by torch.compile and by DataParallel.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module)\.")
_EXPORT_LINES = """Only if you trust the file, export its weights in the environment that wrote it, and open those:
    saved = torch.load({name!r}, weights_only=False)
    model = saved["model"] if isinstance(saved, dict) else saved
    torch.save(model if isinstance(model, dict) else model.state_dict(), "weights.pt")"""


@dataclass(frozen=True)
class Weights:
    """Tensors by name, the configuration stored with them, and the key that it was stored under."""

    tensors: dict[str, Tensor]
    config: Mapping[str, Any] = field(default_factory=dict)
    config_key: str | None = None
    step: int | None = None


def read_weights(path: Path) -> Weights:
    """A bare state dict, or a training checkpoint that holds one. A config.json or config.yaml beside it is read."""
    saved = _read(path)
    if not isinstance(saved, Mapping):
        raise LemmaLensError(f"{path} holds a {type(saved).__name__}, not weights by name; save model.state_dict().")
    state = next((saved[key] for key in _STATE_KEYS if isinstance(saved.get(key), Mapping)), saved)
    tensors = unwrapped(state)
    if not tensors:
        raise LemmaLensError(
            f"{path} holds no weights, only {', '.join(map(str, list(saved)[:8])) or 'an empty dict'}."
        )
    key = next((key for key in _CONFIG_KEYS if isinstance(saved.get(key), Mapping)), None)
    step = next((saved[key] for key in _STEP_KEYS if isinstance(saved.get(key), int)), None)
    return Weights(tensors, _config_beside(path) if key is None else saved[key], key, step)


def unwrapped(state: Mapping[Any, Any]) -> dict[str, Tensor]:
    tensors = {_WRAPPERS.sub("", str(name)): item for name, item in state.items() if isinstance(item, Tensor)}
    require_room(sum(tensor.numel() for tensor in tensors.values()))
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


def _read(path: Path) -> Any:
    damaged = "is cut short, damaged or not a checkpoint"
    try:
        # Both readers map the file, so its size is known before its memory is taken.
        if path.suffix == ".safetensors":
            require_room(path.stat().st_size // 4)
            return load_file(path)
        mapped = zipfile.is_zipfile(path)
        if not mapped:
            require_room(path.stat().st_size // 4)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise LemmaLensError(
                f"{path} is a pickle of whole Python objects ({found[1]}), and opening it could run code. "
                + _EXPORT_LINES.format(name=str(path))
            ) from error
        raise LemmaLensError(f"{path} {damaged} ({path.stat().st_size:,} bytes); copy or save it again.") from error
    except PermissionError as error:
        raise LemmaLensError(f"There is no permission to read {path}.") from error
    except (SafetensorError, OSError, RuntimeError, EOFError, LookupError, ValueError, TypeError) as error:
        raise LemmaLensError(f"{path} {damaged} ({path.stat().st_size:,} bytes); copy or save it again.") from error


def _config_beside(path: Path) -> Mapping[str, Any]:
    for name, parse in (("config.json", json.loads), ("config.yaml", yaml.safe_load)):
        file = path.with_name(name)
        if file.is_file():
            try:
                config = parse(file.read_bytes())
            except (OSError, ValueError, yaml.YAMLError) as error:
                raise LemmaLensError(f"Cannot read {file}, which describes {path.name}; repair or move it.") from error
            if isinstance(config, Mapping):
                return config["model"] if isinstance(config.get("model"), Mapping) else config
    return {}
