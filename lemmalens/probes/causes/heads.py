"""How heads are addressed: (layer, head), where layers count attention modules in running order."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Bool

from lemmalens.core.errors import LemmaLensError
from lemmalens.core.masks import Mask
from lemmalens.models.disentangled import Disentangled
from lemmalens.models.transformer import Transformer

Head = tuple[int, int]


def attention_layers(model: Any) -> list[str]:
    """Such as "blocks.0.attn". An encoder's come first, and cross-attention follows its layer's self-attention."""
    names = [name.removesuffix(".hook_z") for name in getattr(model, "hook_dict", ()) if name.endswith(".hook_z")]
    layers = {name for name in names if name.count(".") == 2 and name.split(".")[1].isdecimal()}
    if not layers:
        raise LemmaLensError("This model has no attention heads with a hook_z, so there are none to intervene on.")
    return sorted(layers, key=lambda name: (not name.startswith("encoder"), int(name.split(".")[1]), "cross" in name))


def is_one_stack(model: Any) -> bool:
    """False for an encoder-decoder, whose layers do not all see the same positions."""
    return all(name == f"blocks.{layer}.attn" for layer, name in enumerate(attention_layers(model)))


def require_one_stack(model: Any, probe: str) -> None:
    if not is_one_stack(model):
        raise LemmaLensError(f"{probe} needs one stack of layers, and this model is an encoder-decoder.")


def require_summed_stream(model: Any, probe: str) -> None:
    require_one_stack(model, probe)
    if isinstance(model, Disentangled):
        raise LemmaLensError(f"{probe} needs layers that add to the residual stream, and this model's append to it.")


def stream_width(model: Any) -> int:
    return model.cfg.width(model.cfg.n_layers) if isinstance(model, Disentangled) else model.cfg.d_model


def all_heads(model: Any) -> list[Head]:
    return [(layer, head) for layer in range(len(attention_layers(model))) for head in range(model.cfg.n_heads)]


def checked_heads(model: Any, heads: Iterable[Any]) -> list[Head]:
    known = all_heads(model)
    given = [tuple(head) if isinstance(head, list | tuple) else head for head in heads]
    for head in given:
        if head not in known:
            raise LemmaLensError(f"There is no head {head!r}; give (layer, head), from (0, 0) to {known[-1]}.")
    return [(int(layer), int(head)) for layer, head in given]


def head_name(head: Head) -> str:
    return f"{head[0]}.{head[1]}"


def visible_keys(model: Any, layer: int, length: int) -> Bool[np.ndarray, "query key"]:
    """Models that come through the bridge are decoders."""
    mask = (
        model.blocks[layer].mask if isinstance(model, Transformer) else Mask.parse(getattr(model.cfg, "mask", "causal"))
    )
    return mask.allowed(length)
