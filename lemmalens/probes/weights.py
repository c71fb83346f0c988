"""What the weights alone say: QK and OV circuits in token and position bases, and how heads compose.

The gain and centring of each norm are folded in. Biases, MLPs and the norms' scales, which vary with the prompt,
are left out.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lemmalens.core.errors import LemmaLensError, require_choice
from lemmalens.probes.causes.heads import Head, all_heads, checked_heads, head_name, require_summed_stream
from lemmalens.probes.norms import read_norm

BASES = ("tokens", "positions")
MAX_BASIS = 4096


@dataclass(frozen=True, eq=False)
class HeadWeights:
    """Each is [d_model, d_head]: scores are x query key^T y, and the head writes y value output^T."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor


@torch.no_grad()
def head_weights(model: Any, head: Any) -> HeadWeights:
    require_summed_stream(model, "Reading weights")
    ((layer, index),) = checked_heads(model, [head])
    block = model.blocks[layer]
    norm, attn = read_norm(model, getattr(block, "ln1", None)), block.attn
    try:
        inputs, output = (attn.W_Q, attn.W_K, attn.W_V), attn.W_O[index].T
    except AttributeError as error:
        raise LemmaLensError(f"This model does not offer W_Q, W_K, W_V and W_O by head ({error}).") from error
    # With grouped queries, several heads share one key and value matrix.
    query, key, value = (norm.gain[:, None] * weight[index * len(weight) // model.cfg.n_heads] for weight in inputs)
    if norm.centres:
        query, key, value, output = (matrix - matrix.mean(0) for matrix in (query, key, value, output))
    return HeadWeights(*(matrix.detach().float().cpu() for matrix in (query, key, value, output)))


def has_position_basis(model: Any) -> bool:
    """Whether positions are vectors in the residual stream. Rotary and ALiBi codes are not."""
    return "hook_pos_embed" in model.hook_dict


@torch.no_grad()
def qk_circuit(
    model: Any, head: Any, basis: str = "tokens", ids: Sequence[int] | None = None, through: Any = None
) -> Float[np.ndarray, "query key"]:
    """The head's score for each pair of the tokens or positions `ids`; each row is centred, as softmax ignores that.

    With `through`, an earlier head, a key is what that head writes after attending to the token or position. An
    induction head shows a diagonal in the token basis through a previous-token head.
    """
    weights = head_weights(model, head)
    queries = keys = _basis(model, basis, ids)
    if through is not None:
        earlier = head_weights(model, through)
        if through[0] >= head[0]:
            raise LemmaLensError(f"Head {head_name(head)} cannot read {head_name(through)}, which is not before it.")
        keys = keys @ earlier.value @ earlier.output.T
    scores = (queries @ weights.query) @ (keys @ weights.key).T
    return (scores - scores.mean(1, keepdim=True)).double().numpy()


@torch.no_grad()
def ov_circuit(
    model: Any, head: Any, basis: str = "tokens", ids: Sequence[int] | None = None, outputs: Sequence[int] | None = None
) -> Float[np.ndarray, "attended output"]:
    """What attending to each token or position adds directly to `outputs`, by default all. Copying is a diagonal.

    Rows of several outputs are centred.
    """
    weights = head_weights(model, head)
    written = _basis(model, basis, ids) @ weights.value @ weights.output.T
    normalised = read_norm(model, getattr(model, "ln_final", None)).linear(written.to(model.W_U))
    effects = normalised.float().cpu() @ _rows(model.W_U.T, outputs, "outputs").T
    return (effects - effects.mean(1, keepdim=True) if effects.shape[1] > 1 else effects).double().numpy()


def composition_scores(model: Any, heads: Iterable[Any] | None = None) -> dict[str, np.ndarray]:
    """For "query", "key" and "value", [earlier, later] over `heads`: |A B| / (|A| |B|) in the Frobenius norm.

    A is the earlier head's OV matrix and B what the later head reads with. Random matrices score about
    1 / sqrt(d_model). The score is 0 where the first head is not in an earlier layer.
    """
    chosen: list[Head] = all_heads(model) if heads is None else checked_heads(model, heads)
    weights = [head_weights(model, head) for head in chosen]
    writes = torch.stack([_unit_factor(one.output, one.value) for one in weights])
    readers = {
        "query": [_unit_factor(one.query, one.key) for one in weights],
        "key": [_unit_factor(one.key, one.query) for one in weights],
        "value": [_unit_factor(one.value, one.output) for one in weights],
    }
    scores = {name: np.zeros((len(chosen), len(chosen))) for name in readers}
    for name, reads in readers.items():
        for later, read in enumerate(reads):
            earlier = [index for index, head in enumerate(chosen) if head[0] < chosen[later][0]]
            scores[name][earlier, later] = (writes[earlier].mT @ read).norm(dim=(1, 2)).numpy()
    return scores


def _unit_factor(near: Tensor, far: Tensor) -> Tensor:
    """near far^T without the orthogonal factor on its far side, which no norm sees, scaled to norm 1."""
    factor = near @ torch.linalg.qr(far, mode="r").R.T
    return factor / factor.norm().clamp(min=1e-30)


def _basis(model: Any, basis: str, ids: Sequence[int] | None) -> Float[Tensor, "id d_model"]:
    require_choice("basis", basis, BASES)
    if basis == "positions" and not has_position_basis(model):
        raise LemmaLensError("This model has no position embeddings, so there is no position basis; use tokens.")
    return _rows(model.W_E if basis == "tokens" else model.W_pos, ids, basis)


def _rows(matrix: Tensor, ids: Sequence[int] | None, what: str) -> Tensor:
    rows = list(range(len(matrix)) if ids is None else ids)
    if not 0 < len(rows) <= MAX_BASIS:
        raise LemmaLensError(f"That is {len(rows):,} {what}; name between 1 and {MAX_BASIS:,} of them.")
    if min(rows) < 0 or max(rows) >= len(matrix):
        raise LemmaLensError(f"The model's {what} are numbered 0 to {len(matrix) - 1}; some given are outside that.")
    return matrix[rows].detach().float().cpu()
