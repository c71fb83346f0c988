"""Hide a compiled model among distractor heads, under a random rotation, to test probes on a known answer.

A distractor reads the whole residual stream and writes as strongly as the true heads do, wherever the program no
longer reads. Later distractors read what it wrote, and a little reaches the output. Where a layer has true heads,
every other distractor is a decoy with a true head's queries, keys and values, which no attention score can expose.
"""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from einops import einsum
from torch import Tensor

from lemmalens.core.errors import LemmaLensError, require_range
from lemmalens.models.transformer import Transformer

Head = tuple[int, int]
_SPARE_DIMENSIONS = 16
# The distractors' effect on the outputs, relative to the outputs' own spread.
_LEAK = 0.02
_SCORE_SPREAD = 2.0
# The axis of each weight that lies along the residual stream.
_READS = {"W_Q": 1, "W_K": 1, "W_V": 1, "W_in": 0, "W_U": 0}
_WRITES = {"W_E": 1, "W_pos": 1, "W_O": 2, "b_O": 0, "W_out": 1, "b_out": 0}


@dataclass(frozen=True, eq=False)
class Disguise:
    """`places` says where each true head went; `decoys` are the distractors that attend as a true head does."""

    model: Transformer
    places: dict[Head, Head]
    decoys: set[Head]


@torch.no_grad()
def disguise(
    model: Transformer,
    true_heads: Iterable[Head],
    inputs: Tensor,
    attention_mask: Tensor | None = None,
    extra_heads: int = 4,
    seed: int = 0,
) -> Disguise:
    """Add `extra_heads` to each layer and fill unused places too. The distractors' scales are set on `inputs`."""
    cfg, true = model.cfg, sorted(true_heads)
    if cfg.normalization_type or cfg.n_encoder_layers or cfg.tie_embeddings or cfg.d_vocab is None or not true:
        raise LemmaLensError("Only a compiled encoder or decoder with at least one head can be disguised.")
    require_range("The number of extra heads", extra_heads, 1, 64)
    generator = torch.Generator().manual_seed(seed)
    # Compiled weights have large gains, which would magnify float32's rounding once the basis is mixed.
    wider = dataclasses.replace(
        cfg, d_model=cfg.d_model + _SPARE_DIMENSIONS, n_heads=cfg.n_heads + extra_heads, dtype="float64"
    )
    hidden = Transformer(wider)
    for name, weight in model.state_dict().items():
        hidden.get_parameter(name)[tuple(map(slice, weight.shape))] = weight
    real = torch.ones_like(inputs, dtype=torch.bool) if attention_mask is None else attention_mask.bool()

    def record(name: str) -> Tensor:
        return hidden.run_with_cache(inputs, real, names_filter=name)[1][name][real]

    strength = torch.stack([_strengths(hidden, layer, record)[head] for layer, head in true]).mean()
    unread = [_unread_after(hidden, layer) for layer in range(cfg.n_layers)]
    places: dict[Head, Head] = {}
    decoys: set[Head] = set()
    for layer, block in enumerate(hidden.blocks):
        here = [head for at, head in true if at == layer]
        distractors = [head for head in range(wider.n_heads) if head not in here]
        copies = {head: here[index % len(here)] for index, head in enumerate(distractors[::2])} if here else {}
        for head in distractors:
            _fill(block.attn, head, copies.get(head), record(f"blocks.{layer}.hook_resid_pre"), generator)
            block.attn.W_O[head] = _normal(generator, wider.d_head, wider.d_model) * unread[layer]
        scales = strength / _strengths(hidden, layer, record)[distractors].clamp(min=1e-6)
        block.attn.W_O[distractors] *= scales[:, None, None]
        order = torch.randperm(wider.n_heads, generator=generator).tolist()
        for name, weight in block.attn.named_parameters():
            if name != "b_O":
                weight.copy_(weight[order])
        places |= {(layer, head): (layer, order.index(head)) for head in here}
        decoys |= {(layer, order.index(head)) for head in copies}
    _leak(hidden, record(f"blocks.{cfg.n_layers - 1}.hook_resid_post"), generator)
    _rotate(hidden, generator)
    return Disguise(hidden, places, decoys)


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def _strengths(model: Transformer, layer: int, record: Any) -> Tensor:
    """The root mean square length of what each head writes."""
    z, out = record(f"blocks.{layer}.attn.hook_z"), model.blocks[layer].attn.W_O
    return einsum(z, out, "row head d_head, head d_head d_model -> row head d_model").square().sum(-1).mean(0).sqrt()


def _unread_after(model: Transformer, layer: int) -> Tensor:
    """True for the residual dimensions that nothing after this layer's attention reads."""
    readers = [model.W_U, *(block.mlp.W_in for block in model.blocks[layer:] if block.has_mlp)]
    for block in model.blocks[layer + 1 :]:
        readers += [weight.transpose(0, 1).flatten(1) for weight in (block.attn.W_Q, block.attn.W_K, block.attn.W_V)]
    return ~torch.cat(readers, dim=1).bool().any(1)


def _fill(attn: Any, head: int, original: int | None, stream: Tensor, generator: torch.Generator) -> None:
    if original is not None:
        for name in ("W_Q", "W_K", "W_V", "b_Q", "b_K", "b_V"):
            getattr(attn, name)[head] = getattr(attn, name)[original]
        return
    for weight in (attn.W_Q, attn.W_K, attn.W_V):
        weight[head] = _normal(generator, *weight.shape[1:]) / stream.square().sum(1).mean().sqrt()
    attn.W_Q[head] *= _SCORE_SPREAD * attn.attn_scale / attn.W_Q.shape[2] ** 0.5


def _leak(model: Transformer, final: Tensor, generator: torch.Generator) -> None:
    leak = _normal(generator, _SPARE_DIMENSIONS, model.cfg.d_vocab_out)
    moved = (final[:, -_SPARE_DIMENSIONS:] @ leak).square().mean().sqrt()
    model.W_U[-_SPARE_DIMENSIONS:] = leak * _LEAK * (final @ model.W_U).var(0).mean().sqrt() / moved


def _rotate(model: Transformer, generator: torch.Generator) -> None:
    factors = torch.linalg.qr(_normal(generator, model.cfg.d_model, model.cfg.d_model))
    rotation = factors.Q * factors.R.diagonal().sign()
    for name, weight in model.named_parameters():
        axis = (_READS | _WRITES).get(name.rpartition(".")[2])
        if axis is not None:
            weight.copy_((weight.movedim(axis, -1) @ rotation).movedim(-1, axis))
