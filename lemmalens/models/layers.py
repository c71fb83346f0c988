"""Embeddings, layer norm and the MLP. Weights multiply from the right, as in TransformerLens."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from lemmalens.models.activations import activate
from lemmalens.models.config import TransformerConfig


def zeros(cfg: TransformerConfig, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=getattr(torch, cfg.dtype)))


def is_hooked(*points: nn.Module) -> bool:
    """Whether anyone listens. If not, a layer may skip the value and take a fused kernel."""
    return any(point._forward_hooks or point._forward_pre_hooks or point._backward_hooks for point in points)


class Embed(nn.Module):
    def __init__(self, cfg: TransformerConfig) -> None:
        super().__init__()
        self.W_E = zeros(cfg, cfg.d_vocab or cfg.d_input or 0, cfg.d_model)
        self.b_E = None if cfg.d_input is None else zeros(cfg, cfg.d_model)

    def forward(
        self, inputs: Int[Tensor, "batch pos"] | Float[Tensor, "batch pos d_input"]
    ) -> Float[Tensor, "batch pos d_model"]:
        if self.b_E is None:
            return F.embedding(inputs, self.W_E)
        return F.linear(inputs.to(self.W_E.dtype), self.W_E.T, self.b_E)


class PosEmbed(nn.Module):
    def __init__(self, cfg: TransformerConfig) -> None:
        super().__init__()
        self.W_pos = zeros(cfg, cfg.n_ctx, cfg.d_model)

    def forward(self, positions: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos d_model"]:
        return F.embedding(positions, self.W_pos)


class Unembed(nn.Module):
    """With tied embeddings it has no matrix of its own."""

    def __init__(self, cfg: TransformerConfig) -> None:
        super().__init__()
        self.W_U = None if cfg.tie_embeddings else zeros(cfg, cfg.d_model, cfg.d_vocab_out)
        self.b_U = zeros(cfg, cfg.d_vocab_out)


class LayerNorm(nn.Module):
    def __init__(self, cfg: TransformerConfig) -> None:
        super().__init__()
        self.eps = cfg.eps
        affine = cfg.normalization_type == "LN"
        self.w = nn.Parameter(zeros(cfg, cfg.d_model).data + 1) if affine else None
        self.b = zeros(cfg, cfg.d_model) if affine else None
        self.hook_scale = HookPoint()
        self.hook_normalized = HookPoint()

    def forward(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        if not is_hooked(self.hook_scale, self.hook_normalized):
            return F.layer_norm(x, x.shape[-1:], self.w, self.b, self.eps)
        x = x - x.mean(-1, keepdim=True)
        scale = self.hook_scale((x.square().mean(-1, keepdim=True) + self.eps).sqrt())
        x = self.hook_normalized(x / scale)
        return x if self.w is None or self.b is None else x * self.w + self.b


def norm(cfg: TransformerConfig) -> nn.Module:
    return LayerNorm(cfg) if cfg.normalization_type else nn.Identity()


class MLP(nn.Module):
    def __init__(self, cfg: TransformerConfig, d_mlp: int) -> None:
        super().__init__()
        self.act_fn = cfg.act_fn
        self.W_in, self.b_in = zeros(cfg, cfg.d_model, d_mlp), zeros(cfg, d_mlp)
        self.W_out, self.b_out = zeros(cfg, d_mlp, cfg.d_model), zeros(cfg, cfg.d_model)
        self.hook_pre = HookPoint()
        self.hook_post = HookPoint()

    def forward(self, x: Float[Tensor, "batch pos d_model"]) -> Float[Tensor, "batch pos d_model"]:
        pre = self.hook_pre(F.linear(x, self.W_in.T, self.b_in))
        return F.linear(self.hook_post(activate(self.act_fn, pre, self.training)), self.W_out.T, self.b_out)
