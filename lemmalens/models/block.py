"""One pre-norm transformer layer: self-attention, optional cross-attention, optional MLP."""

from einops import repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from lemmalens.core.masks import Mask
from lemmalens.models.attention import Attention
from lemmalens.models.config import TransformerConfig, at_layer
from lemmalens.models.layers import MLP, is_hooked, norm


class Block(nn.Module):
    """Only hooks that can take effect exist: a layer with no MLP has no MLP hooks."""

    def __init__(self, cfg: TransformerConfig, layer: int, mask: str, cross_attention: bool) -> None:
        super().__init__()
        self.mask = Mask.parse(mask)
        self.n_heads = cfg.n_heads
        self.has_cross_attention = cross_attention
        self.has_mlp = at_layer(cfg.d_mlp, layer) > 0
        self.hook_resid_pre = HookPoint()
        self.hook_q_input, self.hook_k_input, self.hook_v_input = HookPoint(), HookPoint(), HookPoint()
        self.ln1, self.attn = norm(cfg), Attention(cfg, layer)
        self.hook_attn_out = HookPoint()
        if cross_attention:
            self.ln_cross, self.cross_attn = norm(cfg), Attention(cfg, layer)
            self.hook_cross_attn_out = HookPoint()
        self.hook_resid_mid = HookPoint()
        if self.has_mlp:
            self.hook_mlp_in = HookPoint()
            self.ln2, self.mlp = norm(cfg), MLP(cfg, at_layer(cfg.d_mlp, layer))
            self.hook_mlp_out = HookPoint()
        self.hook_resid_post = HookPoint()

    def forward(
        self,
        resid: Float[Tensor, "batch pos d_model"],
        allowed: Bool[Tensor, "#batch pos pos"],
        rotary_positions: Int[Tensor, "batch pos"] | None = None,
        encoded: Float[Tensor, "batch source d_model"] | None = None,
        encoded_allowed: Bool[Tensor, "#batch 1 source"] | None = None,
    ) -> Float[Tensor, "batch pos d_model"]:
        resid = self.hook_resid_pre(resid)
        resid = resid + self.hook_attn_out(self.attn(*self._attention_inputs(resid), allowed, rotary_positions))
        if self.has_cross_attention:
            crossed = self.cross_attn(self.ln_cross(resid), encoded, encoded, encoded_allowed)
            resid = resid + self.hook_cross_attn_out(crossed)
        resid = self.hook_resid_mid(resid)
        if self.has_mlp:
            # A copy, so that an edit in place reaches the MLP and not the residual stream.
            mlp_in = self.hook_mlp_in(resid.clone()) if is_hooked(self.hook_mlp_in) else resid
            resid = resid + self.hook_mlp_out(self.mlp(self.ln2(mlp_in)))
        return self.hook_resid_post(resid)

    def _attention_inputs(self, resid: Float[Tensor, "batch pos d_model"]) -> list[Tensor]:
        """The normalised query, key and value inputs; a hooked one is a copy for each head."""
        shared = self.ln1(resid)
        return [
            self.ln1(point(repeat(resid, "batch pos d -> batch pos head d", head=self.n_heads).clone()))
            if is_hooked(point)
            else shared
            for point in (self.hook_q_input, self.hook_k_input, self.hook_v_input)
        ]
