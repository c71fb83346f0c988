"""GPT-2's layout as Hugging Face, nanoGPT and regression models with a read-in and a read-out store it."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from lemmalens.core.errors import LemmaLensError
from lemmalens.models.config import TransformerConfig
from lemmalens.models.loading.assembly import Shapes, assemble, check_source, dtype_of, layer_count, shape_of
from lemmalens.models.loading.settings import ACTIVATION_ALIASES, Settings, agreed_heads, ask_for
from lemmalens.models.loading.weight_files import Weights
from lemmalens.models.transformer import Transformer

# The causal mask, stored as a buffer, and cross-attention, which runs only when an encoder is attached.
_UNUSED = re.compile(r"\.attn\.(masked_)?bias$|\.(crossattention|ln_cross_attn)\.")
_BODY = re.compile(r"(.*?)(h\.\d+\.attn\.c_attn\.weight|wpe\.weight)")


def is_gpt2(tensors: Mapping[str, Tensor]) -> bool:
    return any(map(_BODY.fullmatch, tensors))


def from_gpt2(weights: Weights, settings: Settings) -> Transformer:
    tensors = {name: tensor for name, tensor in weights.tensors.items() if not _UNUSED.search(name)}
    source = _Source(tensors, weights.config)
    check_source(source.tensors, source.shapes())
    if weights.config.get("n_embd", source.width) != source.width:
        raise LemmaLensError(
            f"The weights have width {source.width} but the configuration in or beside their file gives n_embd="
            f"{weights.config['n_embd']!r}, so it describes another model; repair or move it."
        )
    layout, usual_activation = source.layout(weights.config_key)
    stored = weights.config.get("activation_function")
    heads = agreed_heads(weights.config.get("n_head"), settings.heads)
    activation = settings.activation or ACTIVATION_ALIASES.get(str(stored), stored) or usual_activation
    hints = {
        "heads": f"a divisor of the width, {source.width}",
        "activation": "gelu in nanoGPT, gelu_new in Hugging Face's GPT-2 and minGPT",
    }
    ask_for({name: hints[name] for name, value in (("heads", heads), ("activation", activation)) if value is None})
    assert heads is not None and activation is not None
    if source.width % heads:
        raise LemmaLensError(f"The width, {source.width}, is not a multiple of {heads} heads; check --heads.")
    if settings.normalization not in (None, "LN"):
        raise LemmaLensError("These weights include their layer norms; leave out --normalization.")
    cfg = source.config(heads, activation, settings)
    return assemble(cfg, source.converted(cfg), layout)


class _Source:
    """The tensors under their own names. `body` is the prefix of the layers, `outer` that of the ends."""

    def __init__(self, tensors: dict[str, Tensor], stored: Mapping[str, Any]) -> None:
        self.tensors, self.stored = tensors, stored
        self.body = next(match[1] for match in map(_BODY.fullmatch, tensors) if match)
        self.outer = re.sub(r"[^.]+\.$", "", self.body)
        self.n_ctx, self.width = shape_of(tensors, f"{self.body}wpe.weight", 2)
        self.layers = layer_count(tensors, f"{self.body}h.", stored.get("n_layer"))
        # nn.Linear keeps [out, in], and Hugging Face's Conv1D [in, out].
        self.is_linear = shape_of(tensors, f"{self.body}h.0.attn.c_attn.weight", 2)[1] == self.width
        self.d_mlp = shape_of(tensors, f"{self.body}h.0.mlp.c_fc.weight", 2)[0 if self.is_linear else 1]
        self.regression = any(
            name.startswith((f"{self.outer}_read_in.", f"{self.outer}_read_out.")) for name in tensors
        )
        self.embed = f"{self.outer}_read_in" if self.regression else f"{self.body}wte"
        self.unembed = f"{self.outer}_read_out" if self.regression else f"{self.outer}lm_head"
        if self.regression:
            tensors.pop(f"{self.body}wte.weight", None)
        elif self.is_linear and f"{self.embed}.weight" not in tensors and f"{self.unembed}.weight" in tensors:
            self.embed = self.unembed  # safetensors keeps one name of a tied pair
        elif f"{self.unembed}.weight" not in tensors and stored.get("tie_word_embeddings", not self.is_linear):
            self.unembed = self.embed
        self.d_in = shape_of(tensors, f"{self.embed}.weight", 2)[self.regression]
        self.d_out = shape_of(tensors, f"{self.unembed}.weight", 2)[0]

    def layout(self, config_key: str | None) -> tuple[str, str | None]:
        """The format's name, and the activation if its code fixes one."""
        if self.regression:
            return "regression GPT-2", None if self.is_linear else "gelu_new"
        if config_key == "model_args":
            return "nanoGPT", "gelu"
        return "GPT-2 state dict", None

    def shapes(self) -> Shapes:
        d = self.width
        matrices = {
            "attn.c_attn": (d, 3 * d),
            "attn.c_proj": (d, d),
            "mlp.c_fc": (d, self.d_mlp),
            "mlp.c_proj": (self.d_mlp, d),
        }
        parts: Shapes = {f"{self.body}ln_f": (d,)}
        for layer in range(self.layers):
            parts |= {f"{self.body}h.{layer}.{name}": shape for name, shape in matrices.items()}
            parts |= {f"{self.body}h.{layer}.{name}": (d,) for name in ("ln_1", "ln_2")}
        expected = {f"{name}.weight": shape[::-1] if self.is_linear else shape for name, shape in parts.items()}
        if not self.is_linear or self.stored.get("bias") or any(f"{name}.bias" in self.tensors for name in parts):
            expected |= {f"{name}.bias": shape[-1:] for name, shape in parts.items()}
        expected[f"{self.body}wpe.weight"] = (self.n_ctx, d)
        expected[f"{self.embed}.weight"] = (d, self.d_in) if self.regression else (self.d_in, d)
        expected[f"{self.unembed}.weight"] = (self.d_out, d)
        if self.regression:
            expected[f"{self.embed}.bias"] = (d,)
        if self.regression or f"{self.unembed}.bias" in self.tensors:
            expected[f"{self.unembed}.bias"] = (self.d_out,)
        return expected

    def config(self, heads: int, activation: str, settings: Settings) -> TransformerConfig:
        d_head = self.width // heads
        scale = settings.attention_scale or (d_head**0.5 if self.stored.get("scale_attn_weights", True) else 1.0)
        by_layer = self.stored.get("scale_attn_by_inverse_layer_idx", False)
        embed, unembed = (self.tensors[f"{name}.weight"] for name in (self.embed, self.unembed))
        return TransformerConfig(
            n_layers=self.layers,
            d_model=self.width,
            n_heads=heads,
            d_head=d_head,
            d_mlp=self.d_mlp,
            n_ctx=self.n_ctx,
            d_vocab=None if self.regression else self.d_in,
            d_input=self.d_in if self.regression else None,
            d_vocab_out=self.d_out,
            output="numbers" if self.regression else "logits",
            mask=settings.masks or "causal",
            act_fn=activation,
            eps=float(self.stored.get("layer_norm_epsilon", 1e-5)),
            attn_scale=tuple(scale * (layer + 1) for layer in range(self.layers)) if by_layer else scale,
            tie_embeddings=not self.regression and torch.equal(embed, unembed),
            dtype=dtype_of(self.tensors),
        )

    def converted(self, cfg: TransformerConfig) -> dict[str, Tensor | None]:
        get, body = self.tensors.get, self.body
        embed = self.tensors[f"{self.embed}.weight"]
        ours = {
            "embed.W_E": embed.T if self.regression else embed,
            "embed.b_E": get(f"{self.embed}.bias") if self.regression else None,
            "pos_embed.W_pos": get(f"{body}wpe.weight"),
            "ln_final.w": get(f"{body}ln_f.weight"),
            "ln_final.b": get(f"{body}ln_f.bias"),
            "unembed.W_U": None if cfg.tie_embeddings else self.tensors[f"{self.unembed}.weight"].T,
            "unembed.b_U": get(f"{self.unembed}.bias"),
        }
        for layer in range(self.layers):
            block = self._block(f"{body}h.{layer}", cfg.n_heads)
            ours |= {f"blocks.{layer}.{name}": tensor for name, tensor in block.items()}
        return ours

    def _block(self, prefix: str, heads: int) -> dict[str, Tensor | None]:
        def matrix(name: str) -> Tensor:
            weight = self.tensors[f"{prefix}.{name}.weight"]
            return weight.t() if self.is_linear else weight

        def bias(name: str) -> Tensor | None:
            return self.tensors.get(f"{prefix}.{name}.bias")

        ours = {
            "attn.W_O": rearrange(matrix("attn.c_proj"), "(head d_head) d -> head d_head d", head=heads),
            "attn.b_O": bias("attn.c_proj"),
            "mlp.W_in": matrix("mlp.c_fc"),
            "mlp.b_in": bias("mlp.c_fc"),
            "mlp.W_out": matrix("mlp.c_proj"),
            "mlp.b_out": bias("mlp.c_proj"),
        }
        for index in "12":
            ours |= {f"ln{index}.w": matrix(f"ln_{index}"), f"ln{index}.b": bias(f"ln_{index}")}
        joined = rearrange(matrix("attn.c_attn"), "d (part head d_head) -> part head d d_head", part=3, head=heads)
        ours |= {f"attn.W_{part}": weight for part, weight in zip("QKV", joined, strict=True)}
        if (biases := bias("attn.c_attn")) is not None:
            split = rearrange(biases, "(part head d_head) -> part head d_head", part=3, head=heads)
            ours |= {f"attn.b_{part}": weight for part, weight in zip("QKV", split, strict=True)}
        return ours
