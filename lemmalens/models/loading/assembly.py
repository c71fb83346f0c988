"""The steps that every converter shares: read shapes, check the source's tensors by its own names, and build."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lemmalens.core.errors import LemmaLensError
from lemmalens.models.checkpoints import check_tensors
from lemmalens.models.config import TransformerConfig
from lemmalens.models.transformer import Transformer

Shapes = dict[str, tuple[int, ...]]


def shape_of(tensors: Mapping[str, Tensor], name: str, axes: int) -> tuple[int, ...]:
    if name not in tensors:
        raise LemmaLensError(f"The weights cannot be used: {name} is missing. Export them again.")
    if tensors[name].ndim != axes:
        raise LemmaLensError(f"The weights cannot be used: {name} has {tensors[name].ndim} axes, not {axes}.")
    return tuple(tensors[name].shape)


def layer_count(tensors: Mapping[str, Tensor], prefix: str, stored: Any = None) -> int:
    """The stored number if there is one, so that a missing last layer is noticed."""
    found = [re.match(rf"{re.escape(prefix)}(\d{{1,3}})\.", name) for name in tensors]
    counted = 1 + max((int(match[1]) for match in found if match), default=-1)
    return stored if isinstance(stored, int) and 0 <= stored <= 1000 else counted


def check_source(tensors: Mapping[str, Tensor], expected: Shapes) -> None:
    check_tensors(dict(tensors), {name: torch.empty(shape, device="meta") for name, shape in expected.items()})
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            raise LemmaLensError(f"{name} holds {tensor.dtype} values; export the model without quantisation.")


def dtype_of(tensors: Mapping[str, Tensor]) -> str:
    """Half precision is widened, since it is slow on a CPU and too coarse to compare predictions."""
    return "float64" if any(tensor.dtype == torch.float64 for tensor in tensors.values()) else "float32"


@torch.no_grad()
def assemble(
    cfg: TransformerConfig, tensors: Mapping[str, Tensor | None], layout: str, assumptions: Sequence[str] = ()
) -> Transformer:
    """A bias given as None stays zero."""
    model = Transformer(cfg)
    for name, tensor in tensors.items():
        if tensor is not None:
            model.get_parameter(name).copy_(tensor)
    model.metadata["source"] = {"format": layout, "assumptions": list(assumptions)}
    return model
