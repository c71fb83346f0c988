"""Recognise a state dict, or a live module, by the names of its tensors."""

import copy
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lemmalens.core.errors import LemmaLensError
from lemmalens.models.config import ACTIVATIONS
from lemmalens.models.loading.agreement import sample_of
from lemmalens.models.loading.gpt2 import from_gpt2, is_gpt2
from lemmalens.models.loading.lens import from_lens, is_lens
from lemmalens.models.loading.settings import Settings
from lemmalens.models.loading.weight_files import Weights, unwrapped
from lemmalens.models.transformer import Transformer


def from_weights(weights: Weights, settings: Settings) -> Transformer:
    if is_gpt2(weights.tensors):
        convert = from_gpt2
    elif is_lens(weights.tensors):
        convert = from_lens
    else:
        raise LemmaLensError(
            f"These weights ({', '.join(list(weights.tensors)[:3])}, ...) are not named as GPT-2's, nanoGPT's or "
            "HookedTransformer's are; rename them, or for another Hugging Face model give its whole folder."
        )
    try:
        model = convert(weights, settings)
    except (ValueError, TypeError, LookupError) as error:
        if not weights.config:
            raise
        raise LemmaLensError(f"The configuration stored with the weights is invalid ({error}); repair it.") from error
    if weights.step is not None:
        model.metadata["step"] = weights.step
    return model


def from_module(module: nn.Module, settings: Settings) -> Transformer:
    """A copy. The module can be run, so settings that it does not state are found by comparing outputs."""
    module = in_full_precision(module)
    weights = Weights(unwrapped(module.state_dict()), _stated_config(module))
    names = list(weights.tensors)
    needs_activation = any(".mlp." in name for name in names)
    needs_normalization = is_lens(weights.tensors) and "ln_final.w" not in names
    activations = [settings.activation] if settings.activation or not needs_activation else ACTIVATIONS
    normalizations = (
        [settings.normalization] if settings.normalization or not needs_normalization else ("LNPre", "none")
    )
    sample, best, smallest = None, None, torch.inf
    for activation, normalization in itertools.product(activations, normalizations):
        model = from_weights(weights, dataclasses.replace(settings, activation=activation, normalization=normalization))
        sample = sample or sample_of(module, model.cfg.n_ctx, model.cfg.d_vocab, model.cfg.d_input)
        if (difference := sample.difference(model)) < smallest or best is None:
            best, smallest = model, difference
    assert sample is not None and best is not None
    sample.require_agreement(best, "check --heads, --mask and --attention-scale against its code")
    return best


def in_full_precision(module: nn.Module) -> nn.Module:
    """The module itself, or a float32 copy: half precision is too coarse to compare with."""
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in module.parameters()):
        return copy.deepcopy(module).float()
    return module


def _stated_config(module: nn.Module) -> Mapping[str, Any]:
    """What the module and its parts say of themselves; the outermost wins."""
    stated: dict[str, Any] = {}
    for part in reversed(list(module.modules())):
        for name in ("num_heads", "n_head"):
            if isinstance(getattr(part, name, None), int):
                stated["n_head"] = getattr(part, name)
        for name in ("config", "cfg"):
            config = getattr(part, name, None)
            stated |= config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
    return stated
