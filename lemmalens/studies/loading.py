"""`ll.load`: one door for every kind of model."""

from importlib import import_module
from pathlib import Path
from typing import Any

from lemmalens.core.errors import require_choice
from lemmalens.models.checkpoints import read_checkpoint

_KINDS = {
    "transformer": "models.transformer:Transformer",
    "compiled": "constructions.rasp.model:CompiledModel",
    "lsa": "models.lsa:LinearAttention",
    "disentangled": "models.disentangled:Disentangled",
}


def load(source: Any) -> Any:
    checkpoint = read_checkpoint(Path(source))
    require_choice("kind of model", checkpoint.kind, _KINDS)
    module, name = _KINDS[checkpoint.kind].split(":")
    return getattr(import_module(f"lemmalens.{module}"), name).from_checkpoint(checkpoint)
