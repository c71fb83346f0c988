"""Direct attribution: each output as a sum of what the embedding, the heads and the MLPs write."""

from dataclasses import dataclass

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from lemmalens.core.errors import LemmaLensError
from lemmalens.probes.causes.experiments import Experiment
from lemmalens.probes.causes.heads import all_heads, attention_layers, head_name, require_summed_stream
from lemmalens.probes.norms import read_norm

MAX_ENTRIES = 2**26
_TOLERANCE = 1e-3


@dataclass(frozen=True, eq=False)
class Attribution:
    """`parts` sum over their first axis to `total`, the outputs that the metric reads."""

    names: list[str]
    parts: Float[np.ndarray, "part prompt position output"]
    total: Float[np.ndarray, "prompt position output"]


@torch.no_grad()
def attribute_outputs(experiment: Experiment) -> Attribution:
    """The final norm is applied to each part with the scale of the whole, which makes the sum exact.

    No part is a remainder: the sum is checked against the model's own outputs, and a mismatch is an error.
    """
    model, outputs = experiment.model, experiment.metric.outputs
    require_summed_stream(model, "Direct attribution")
    unembed, output_bias = model.W_U, model.b_U
    if outputs is not None:
        unembed, output_bias = unembed[:, list(outputs)], output_bias[list(outputs)]
    entries = len(all_heads(model)) * len(experiment) * len(experiment.metric.positions) * unembed.shape[1]
    if entries > MAX_ENTRIES:
        raise LemmaLensError(f"That is {entries:,} attributions and the limit is {MAX_ENTRIES:,}; read fewer outputs.")
    norm = read_norm(model, getattr(model, "ln_final", None))
    chunks, totals = [], []
    for rows in experiment.chunks(copies=4):
        writes, total = _writes(experiment[rows])
        scale = norm.scale(torch.stack(list(writes.values())).sum(0))
        parts = {name: norm.linear(write) / scale @ unembed for name, write in writes.items()}
        parts["output bias"] = (norm.bias @ unembed + output_bias).expand_as(total)
        chunks.append(torch.stack(list(parts.values())).cpu())
        totals.append(total.cpu())
    found = Attribution(list(parts), torch.cat(chunks, dim=1).double().numpy(), torch.cat(totals).double().numpy())
    error = np.abs(found.parts.sum(0) - found.total).max()
    if not error <= _TOLERANCE * np.abs(found.total).max() + 1e-6:
        raise LemmaLensError(
            f"The parts miss the outputs by {error:.3g}, so this model's outputs are not a sum of what its layers "
            "write (it may normalise between layers, or cap its logits). Patch heads instead."
        )
    return found


def _writes(experiment: Experiment) -> tuple[dict[str, Tensor], Tensor]:
    """What each part adds to the residual stream where the metric reads, and the outputs there."""
    model, layers = experiment.model, range(len(attention_layers(experiment.model)))
    hooks, positions = model.hook_dict, list(experiment.metric.positions)
    names = [f"blocks.{layer}.{name}" for layer in layers for name in ("attn.hook_z", "hook_mlp_out")]
    kept: dict[str, Tensor] = {}
    total = experiment.values(
        [
            (name, lambda value, hook, name=name: kept.update({name: value[:, positions]}))
            for name in ["blocks.0.hook_resid_pre", *names]
            if name in hooks
        ]
    )
    writes = {"embedding": kept["blocks.0.hook_resid_pre"], "attention biases": 0 * kept["blocks.0.hook_resid_pre"]}
    for layer in layers:
        attn, z = model.blocks[layer].attn, kept[f"blocks.{layer}.attn.hook_z"]
        heads = einsum(z, attn.W_O, "batch pos head d_head, head d_head d_model -> head batch pos d_model")
        writes |= {f"head {head_name((layer, head))}": write for head, write in enumerate(heads)}
        if getattr(attn, "b_O", None) is not None:
            writes["attention biases"] += attn.b_O
        if f"blocks.{layer}.hook_mlp_out" in kept:
            writes[f"MLP {layer}"] = kept[f"blocks.{layer}.hook_mlp_out"]
    return writes, total
