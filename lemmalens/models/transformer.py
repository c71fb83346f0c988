"""The one hooked transformer: decoder, encoder or encoder-decoder, on tokens or real vectors."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from lemmalens.core.errors import LemmaLensError
from lemmalens.models.block import Block
from lemmalens.models.config import TransformerConfig, at_layer
from lemmalens.models.hooked import HookedModel
from lemmalens.models.layers import Embed, PosEmbed, Unembed, norm


def _stacked(part: str, name: str) -> property:
    return property(lambda model: torch.stack([getattr(getattr(block, part), name) for block in model.blocks]))


class Transformer(HookedModel):
    """Weights start at zero, ready to be written; `randomise` prepares them for training.

    Decoder layers are `blocks.L`, with `blocks.L.cross_attn` if there is an encoder, whose layers are
    `encoder.L`.
    """

    kind: ClassVar[str] = "transformer"
    config_type: ClassVar[type] = TransformerConfig
    cfg: TransformerConfig

    W_Q, W_K, W_V, W_O = (_stacked("attn", name) for name in ("W_Q", "W_K", "W_V", "W_O"))
    b_Q, b_K, b_V, b_O = (_stacked("attn", name) for name in ("b_Q", "b_K", "b_V", "b_O"))
    W_in, W_out, b_in, b_out = (_stacked("mlp", name) for name in ("W_in", "W_out", "b_in", "b_out"))

    def __init__(self, cfg: TransformerConfig) -> None:
        super().__init__(cfg)
        self.embed, self.hook_embed = Embed(cfg), HookPoint()
        if cfg.positional == "learned":
            self.pos_embed, self.hook_pos_embed = PosEmbed(cfg), HookPoint()
        has_encoder = cfg.n_encoder_layers > 0
        self.encoder: Any = nn.ModuleList(Block(cfg, i, cfg.encoder_mask, False) for i in range(cfg.n_encoder_layers))
        if has_encoder:
            self.ln_encoder = norm(cfg)
        self.blocks: Any = nn.ModuleList(Block(cfg, i, at_layer(cfg.mask, i), has_encoder) for i in range(cfg.n_layers))
        self.ln_final, self.unembed = norm(cfg), Unembed(cfg)
        self.setup()

    @property
    def W_E(self) -> Float[Tensor, "d_vocab d_model"]:
        return self.embed.W_E

    @property
    def W_pos(self) -> Float[Tensor, "n_ctx d_model"]:
        return self.pos_embed.W_pos

    @property
    def W_U(self) -> Float[Tensor, "d_model d_vocab_out"]:
        return self.embed.W_E.T if self.unembed.W_U is None else self.unembed.W_U

    @property
    def b_U(self) -> Float[Tensor, " d_vocab_out"]:
        return self.unembed.b_U

    @torch.no_grad()
    def randomise(self, seed: int, std: float | None = None) -> Self:
        """Normal matrices. The default scale, 0.8 / sqrt(d_model), is near GPT-2's 0.02 at its widths."""
        generator = torch.Generator().manual_seed(seed)
        scale = 0.8 / self.cfg.d_model**0.5 if std is None else std
        for name, weight in self.named_parameters():
            if ".W_" in name:
                weight.copy_(torch.randn(weight.shape, generator=generator) * scale)
        return self

    def forward(
        self,
        inputs: Any,
        attention_mask: Any = None,
        *,
        positions: Int[Tensor, "batch pos"] | None = None,
        source_length: int | None = None,
    ) -> Float[Tensor, "batch pos d_vocab_out"]:
        """Outputs for token ids [batch, pos] or vectors [batch, pos, d_input]; one prompt may lack its batch axis.

        `attention_mask` [batch, pos] is 1 at real tokens and 0 at padding, on either side. Padding is never
        attended to, and `positions` by default count real tokens only.
        """
        return self.read_out(self.final_states(inputs, attention_mask, positions, source_length))

    def final_states(
        self,
        inputs: Any,
        attention_mask: Any = None,
        positions: Int[Tensor, "batch pos"] | None = None,
        source_length: int | None = None,
    ) -> Float[Tensor, "batch pos d_model"]:
        """The residual stream after the last layer, before the final norm."""
        inputs = self._checked(inputs)
        real = None if attention_mask is None else self._checked_mask(attention_mask, inputs)
        if positions is None:
            counted = torch.ones(inputs.shape[:2], dtype=torch.bool, device=self.device) if real is None else real
            positions = (counted.cumsum(1) - 1).clamp(min=0)
        resid = self.hook_embed(self.embed(inputs))
        if self.cfg.positional == "learned":
            if (needed := int(positions.max()) + 1) > self.cfg.n_ctx:
                raise LemmaLensError(
                    f"The sequence has {needed} positions but the model has {self.cfg.n_ctx}; use a shorter one."
                )
            resid = resid + self.hook_pos_embed(self.pos_embed(positions))
        if not self.encoder:
            return self.run_blocks(self.blocks, resid, real, positions)
        split = self.cfg.source_length if source_length is None else source_length
        return self._encode_and_decode(resid, real, positions, split)

    def run_blocks(
        self,
        blocks: Sequence[Block] | nn.ModuleList,
        resid: Float[Tensor, "batch pos d_model"],
        real: Bool[Tensor, "batch pos"] | None = None,
        positions: Int[Tensor, "batch pos"] | None = None,
        **cross_attention: Tensor,
    ) -> Float[Tensor, "batch pos d_model"]:
        """Run some layers on a residual stream, such as `model.blocks[3:]` on a cached one."""
        batch, length = resid.shape[:2]
        if self.cfg.positional != "rotary":
            positions = None
        elif positions is None:
            positions = torch.arange(length, device=resid.device).expand(batch, length)
        block: Any
        for block in blocks:
            allowed = torch.from_numpy(block.mask.allowed(length)).to(resid.device)[None]
            if real is not None:
                # Masks count real tokens, and a pad sees itself so that its softmax is defined.
                rank = (real.cumsum(1) - 1).clamp(min=0)
                allowed = allowed[0][rank[:, :, None], rank[:, None, :]] & real[:, None, :]
                allowed = allowed | torch.eye(length, dtype=torch.bool, device=resid.device)
            resid = block(resid, allowed, positions, **cross_attention)
        return resid

    def read_out(
        self, resid: Float[Tensor, "*batch d_model"], outputs: Int[Tensor, " out"] | None = None
    ) -> Float[Tensor, "*batch out"]:
        """The final norm and the unembedding, for all outputs or only the listed ones."""
        if outputs is None:
            return F.linear(self.ln_final(resid), self.W_U.T, self.b_U)
        return F.linear(self.ln_final(resid), self.W_U.T[outputs], self.b_U[outputs])

    def _encode_and_decode(
        self,
        resid: Float[Tensor, "batch pos d_model"],
        real: Bool[Tensor, "batch pos"] | None,
        positions: Int[Tensor, "batch pos"],
        split: int,
    ) -> Float[Tensor, "batch pos d_model"]:
        if not 0 < split < resid.shape[1]:
            raise LemmaLensError(f"source_length={split} leaves no source or no slot in {resid.shape[1]} positions.")
        source_real, slot_real = (None, None) if real is None else (real[:, :split], real[:, split:])
        encoded = self.run_blocks(self.encoder, resid[:, :split], source_real, positions[:, :split])
        visible = torch.ones(1, split, dtype=torch.bool, device=self.device) if source_real is None else source_real
        cross_attention = {"encoded": self.ln_encoder(encoded), "encoded_allowed": visible[:, None]}
        decoded = self.run_blocks(self.blocks, resid[:, split:], slot_real, positions[:, split:], **cross_attention)
        return torch.cat([encoded, decoded], dim=1)

    def _checked(self, inputs: Any) -> Tensor:
        cfg = self.cfg
        wanted = "token ids [batch, pos]" if cfg.d_vocab else f"vectors [batch, pos, {cfg.d_input}]"
        try:
            tensor = torch.as_tensor(inputs, device=self.device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise LemmaLensError(f"The model takes {wanted}, but this input is no such array ({error}).") from error
        axes = 2 if cfg.d_vocab else 3
        tensor = tensor[None] if tensor.ndim == axes - 1 else tensor
        fits = not tensor.is_floating_point() if cfg.d_vocab else tensor.shape[-1:] == (cfg.d_input,)
        if tensor.ndim != axes or not fits or tensor.numel() == 0:
            raise LemmaLensError(f"The model takes {wanted}, but got {tensor.dtype} of shape {tuple(tensor.shape)}.")
        if cfg.d_vocab is None:
            return tensor.to(self.W_E.dtype)
        for token in (int(tensor.min()), int(tensor.max())):
            if not 0 <= token < cfg.d_vocab:
                raise LemmaLensError(f"The token id {token} is outside the vocabulary, 0 to {cfg.d_vocab - 1}.")
        return tensor.long()

    def _checked_mask(self, attention_mask: Any, inputs: Tensor) -> Bool[Tensor, "batch pos"]:
        mask = torch.atleast_2d(torch.as_tensor(attention_mask, device=self.device))
        if mask.shape != inputs.shape[:2] or ((mask != 0) & (mask != 1)).any():
            raise LemmaLensError(
                f"attention_mask must have shape {tuple(inputs.shape[:2])}, with 1 at real tokens and 0 at padding; "
                f"it has shape {tuple(mask.shape)}. Other masks belong in the model's configuration."
            )
        return mask.bool()
