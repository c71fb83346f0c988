"""What goes in a head's place: its mean output, its output on another prompt, or on prompts of your choice."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lemmalens.core.errors import LemmaLensError
from lemmalens.probes.causes.experiments import Experiment
from lemmalens.probes.causes.heads import attention_layers

# For some rows of an experiment, each layer's outputs [batch or 1, pos, head, d_head].
Replacement = Callable[[slice], list[Tensor]]


def z_hooks(model: Any) -> list[str]:
    return [f"{layer}.hook_z" for layer in attention_layers(model)]


def mean_outputs(experiment: Experiment) -> Replacement:
    """Mean ablation: each head's mean over the prompts, position by position."""
    _require_two_prompts(experiment, "Mean ablation")
    names = z_hooks(experiment.model)
    sums: dict[str, Any] = dict.fromkeys(names, 0)
    counts: dict[str, Any] = dict.fromkeys(names, 0)
    for rows in experiment.chunks():
        part = experiment[rows]
        for name, z in part.record(names).items():
            length = z.shape[1]
            real = (part.real[:, :length] if name.startswith("encoder") else part.real[:, -length:])[..., None, None]
            sums[name] = sums[name] + (z * real).sum(0, keepdim=True)
            counts[name] = counts[name] + real.sum(0, keepdim=True)
    means = [sums[name] / counts[name].clamp(min=1) for name in names]
    return lambda rows: means


def resampled_outputs(experiment: Experiment, seed: int = 0) -> Replacement:
    """Resample ablation: each head's output on another of the prompts, drawn at random."""
    _require_two_prompts(experiment, "Resample ablation")
    if (experiment.real != experiment.real[0]).any():
        raise LemmaLensError(
            "Resampling would put padding in the place of tokens; use prompts of one length, or means."
        )
    order = torch.randperm(len(experiment), generator=torch.Generator().manual_seed(seed))
    donors = order.roll(1)[order.argsort()]
    return outputs_on(experiment, experiment.inputs[donors])


def outputs_on(experiment: Experiment, inputs: Any) -> Replacement:
    """Activation patching: each head's output on the same row of `inputs`, which share the experiment's padding."""
    inputs = torch.as_tensor(inputs, device=experiment.inputs.device)
    if inputs.shape != experiment.inputs.shape:
        raise LemmaLensError(
            f"The prompts to patch from have shape {tuple(inputs.shape)}, and those to patch "
            f"{tuple(experiment.inputs.shape)}; they must match, position for position."
        )
    if (inputs == experiment.inputs).all():
        raise LemmaLensError("The patch cannot take effect: the prompts to patch from are the same as those to patch.")
    source, names = dataclasses.replace(experiment, inputs=inputs), z_hooks(experiment.model)

    def outputs(rows: slice) -> list[Tensor]:
        kept = source[rows].record(names)
        return [kept[name] for name in names]

    return outputs


def _require_two_prompts(experiment: Experiment, method: str) -> None:
    if (experiment.inputs == experiment.inputs[0]).all() and (experiment.real == experiment.real[0]).all():
        raise LemmaLensError(f"{method} cannot take effect on one prompt, or copies of it; give prompts that differ.")
