"""State dicts of TransformerLens's former `HookedTransformer`. Its weights have our names and shapes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lemmalens.core.errors import LemmaLensError
from lemmalens.core.masks import Mask
from lemmalens.models.config import TransformerConfig
from lemmalens.models.loading.assembly import assemble, check_source, dtype_of, layer_count, shape_of
from lemmalens.models.loading.settings import ACTIVATION_ALIASES, Settings, agreed_heads, ask_for
from lemmalens.models.loading.weight_files import Weights
from lemmalens.models.transformer import Transformer

_BUFFERS = (".mask", ".IGNORE", ".rotary_sin", ".rotary_cos")
_ANCHORS = ("embed.W_E", "blocks.0.attn.W_Q")
# Settings of the old configuration that change the computation, each with the values that we reproduce.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "positional_embedding_type": ("standard", "rotary"),
    "parallel_attn_mlp": (False,),
    "gated_mlp": (False,),
    "final_rms": (False,),
    "post_embedding_ln": (False,),
    "rotary_adjacent_pairs": (False,),
    "normalization_type": ("LN", "LNPre", None),
    "attn_scores_soft_cap": (-1.0,),
    "output_logits_soft_cap": (-1.0,),
}
_UNSEEN = (
    "A bare HookedTransformer state dict does not record its attention direction, windows, score scale or position "
    "code, so that library's defaults were used where no flag was given: see --mask and --attention-scale."
)


def is_lens(tensors: Mapping[str, Tensor]) -> bool:
    return any(name.endswith(_ANCHORS) for name in tensors)


def from_lens(weights: Weights, settings: Settings) -> Transformer:
    prefix = next(name.removesuffix(end) for name in weights.tensors for end in _ANCHORS if name.endswith(end))
    everything = {name.removeprefix(prefix): tensor for name, tensor in weights.tensors.items()}
    tensors = {name: tensor for name, tensor in everything.items() if not name.endswith(_BUFFERS)}
    stored = weights.config if "d_head" in weights.config else {}
    _refuse_other_architectures(everything, stored)
    cfg = _config(everything, stored, settings)
    with torch.device("meta"):
        check_source(tensors, {name: tuple(item.shape) for name, item in Transformer(cfg).state_dict().items()})
    told = stored or (settings.mask and settings.attention_scale)
    return assemble(cfg, tensors, "HookedTransformer", [] if told else [_UNSEEN])


def _config(tensors: Mapping[str, Tensor], stored: Mapping[str, Any], settings: Settings) -> TransformerConfig:
    d_vocab, d_model = shape_of(tensors, "embed.W_E", 2)
    layers = layer_count(tensors, "blocks.", stored.get("n_layers"))
    heads, _, d_head = shape_of(tensors, "blocks.0.attn.W_Q", 3)
    agreed_heads(heads, settings.heads)
    has_mlp = any(".mlp." in name for name in tensors)
    activation = settings.activation or stored.get("act_fn") or (None if has_mlp else "relu")
    normalization = settings.normalization
    if normalization is None and any(name.endswith(("ln1.w", "ln_final.w")) for name in tensors):
        normalization = "LN"
    elif normalization is None and "normalization_type" in stored:
        normalization = "LNPre" if stored["normalization_type"] else "none"
    hints = {
        "activation": (activation, "the configuration's act_fn, such as relu, gelu or gelu_new"),
        "normalization": (normalization, "LNPre if layer norms were folded into the weights, none if there were none"),
    }
    ask_for({name: hint for name, (value, hint) in hints.items() if value is None})
    rotary = tensors.get("blocks.0.attn.rotary_sin")
    scale = settings.attention_scale or _stored_scale(stored, d_head)
    by_layer = stored.get("scale_attn_by_inverse_layer_idx", False)
    mask = settings.masks or ("full" if stored.get("attention_dir") == "bidirectional" else None)
    return TransformerConfig(
        n_layers=layers,
        d_model=d_model,
        n_heads=heads,
        d_head=d_head,
        d_mlp=shape_of(tensors, "blocks.0.mlp.W_in", 2)[1] if has_mlp else 0,
        n_ctx=shape_of(tensors, "pos_embed.W_pos", 2)[0] if rotary is None else len(rotary),
        d_vocab=d_vocab,
        d_vocab_out=shape_of(tensors, "unembed.W_U", 2)[1],
        mask=mask or tuple(_mask(tensors, stored, layer) for layer in range(layers)),
        act_fn=ACTIVATION_ALIASES.get(str(activation), str(activation)),
        normalization_type=None if normalization == "none" else normalization,
        eps=float(stored.get("eps", 1e-5)),
        positional="learned" if rotary is None else "rotary",
        attn_scale=tuple(scale * (layer + 1) for layer in range(layers)) if by_layer else scale,
        dtype=dtype_of(tensors),
    )


def _stored_scale(stored: Mapping[str, Any], d_head: int) -> float:
    if not stored.get("use_attn_scale", True):
        return 1.0
    scale = float(stored.get("attn_scale") or -1)
    return scale if scale > 0 else d_head**0.5


def _mask(tensors: Mapping[str, Tensor], stored: Mapping[str, Any], layer: int) -> str:
    """A local layer's window shows in its stored mask, which later versions leave empty."""
    if stored.get("use_local_attn") and stored["attn_types"][layer] == "local":
        return f"window:{stored['window_size']}"
    name = f"blocks.{layer}.attn.mask"
    if name not in tensors or tensors[name].ndim != 2 or not tensors[name].numel():
        return "causal"
    allowed = tensors[name].bool().numpy()
    for mask in ("causal", "full", f"window:{max(1, allowed[-1].sum())}"):
        if allowed.shape[0] == allowed.shape[1] and (Mask.parse(mask).allowed(len(allowed)) == allowed).all():
            return mask
    raise LemmaLensError(f"{name} is neither causal nor a window; name the mask with --mask.")


def _refuse_other_architectures(tensors: Mapping[str, Tensor], stored: Mapping[str, Any]) -> None:
    found = [f"{key}={stored[key]!r}" for key, fine in _SUPPORTED.items() if stored.get(key, fine[0]) not in fine]
    found += [name for name in ("blocks.0.mlp.W_gate", "blocks.0.attn._W_K") if name in tensors]
    if "ln_final.w" in tensors and not any(name.endswith(("ln1.b", "ln_final.b")) for name in tensors):
        found.append("RMS norm (ln_final.w without ln_final.b)")
    if (sines := tensors.get("blocks.0.attn.rotary_sin")) is not None:
        half = shape_of(tensors, "blocks.0.attn.W_Q", 3)[2] // 2
        usual = (10_000 ** (-torch.arange(half) / half)).sin().repeat(2)
        if sines.shape[1:] != usual.shape or not torch.allclose(sines[1:2].float(), usual, atol=1e-3):
            found.append("a partial, paired or rescaled rotary code")
    if found:
        raise LemmaLensError(
            f"This HookedTransformer uses {' and '.join(found)}, which cannot be reproduced; "
            "open the Hugging Face model that it came from instead."
        )
