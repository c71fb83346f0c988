"""Hugging Face decoders. A GPT-2 becomes our own transformer; the others go through TransformerLens's bridge."""

import copy
import functools
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from lemmalens.core.errors import LemmaLensError
from lemmalens.core.progress import note
from lemmalens.models.config import ACTIVATIONS
from lemmalens.models.inputs import checked_inputs
from lemmalens.models.loading.agreement import sample_of
from lemmalens.models.loading.gpt2 import from_gpt2
from lemmalens.models.loading.memory import require_room
from lemmalens.models.loading.settings import ACTIVATION_ALIASES, Settings
from lemmalens.models.loading.state_dicts import in_full_precision
from lemmalens.models.loading.weight_files import SUFFIXES, Weights, read_weights, unwrapped

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")


class DownloadError(LemmaLensError):
    """The hub did not give this model."""


def from_pretrained(name: str, bridge: bool = False) -> Any:
    """A hub name or a folder. Code that comes with a model is never run."""
    note(f"Loading {name}")
    with _quietly():
        source = _read_model(name, _read_config(name))
        model = from_huggingface(source, bridge, is_ours=True)
        attach_tokenizer(model, read_tokenizer(name))
    model.metadata["source"]["name"] = Path(name).name if Path(name).is_dir() else name
    return model


def from_huggingface(source: Any, bridge: bool = False, is_ours: bool = False) -> Any:
    """The bridge rewires the module that it wraps, so it gets a copy unless the module `is_ours`."""
    source, config = in_full_precision(source), source.config
    _require_decoder(config)
    if source.get_output_embeddings() is None:
        raise LemmaLensError(
            f"A {type(source).__name__} has no output layer; use the model with a language-model head."
        )
    for name, weight in source.named_parameters():
        if not weight.isfinite().all():
            raise LemmaLensError(f"The weights cannot be used: {name} holds NaN or infinity. Export them again.")
    sample = sample_of(source, getattr(config, "max_position_embeddings", 24), config.get_text_config().vocab_size)
    activation = getattr(config, "activation_function", None)
    if not bridge and config.model_type == "gpt2" and activation in (*ACTIVATIONS, *ACTIVATION_ALIASES):
        model = from_gpt2(Weights(unwrapped(source.state_dict()), config.to_dict()), Settings())
        model.metadata["source"]["format"] = "Hugging Face GPT-2"
        sample.require_agreement(model, "try --bridge")
        return model
    bridged = _bridged(source if is_ours else copy.deepcopy(source).cpu())
    way_out = (
        "leave out --bridge" if bridge and config.model_type == "gpt2" else "TransformerLens does not reproduce it"
    )
    sample.require_agreement(bridged, way_out)
    return bridged


def read_tokenizer(name: str) -> Any:
    """None if there is none. Asked for a missing one, transformers makes up a tokenizer with one token."""
    is_folder = Path(name).is_dir()
    if is_folder and not any((Path(name) / file).is_file() for file in _TOKENIZER_FILES):
        return None
    try:
        with _quietly():
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        if is_folder:
            raise LemmaLensError(f"Cannot read the tokenizer in {name} ({_gist(error)}); save it again.") from error
        return None
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def attach_tokenizer(model: Any, tokenizer: Any) -> None:
    if tokenizer is not None and hasattr(model, "original_model"):
        from transformer_lens.model_bridge.sources._bridge_builder import configure_tokenizer

        tokenizer = configure_tokenizer(tokenizer, model.cfg)
    model.tokenizer = tokenizer


def _read_config(name: str) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub client, JSON and validation errors share no base
        if isinstance(error, OSError) and not Path(name).is_dir():
            raise DownloadError(name) from error
        raise LemmaLensError(f"Cannot use the configuration of {name}: {_gist(error)}") from error
    _require_decoder(config)
    if (layers := getattr(config, "num_hidden_layers", 0)) > 1000:
        raise LemmaLensError(f"{name} has {layers:,} layers and the limit is 1,000; use a smaller model.")
    try:
        with torch.device("meta"):
            outline = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:
        raise LemmaLensError(f"Cannot build {name} as a decoder: {_gist(error)}") from error
    require_room(sum(weight.numel() for weight in outline.parameters()))
    return config


def _require_decoder(config: Any) -> None:
    masked = any(name.endswith("ForMaskedLM") for name in getattr(config, "architectures", None) or ())
    if masked or getattr(config, "is_encoder_decoder", False):
        raise LemmaLensError(
            f"Of Hugging Face's models only decoders can be opened, and {config.model_type} is not one."
        )


def _read_model(name: str, config: Any) -> nn.Module:
    try:
        source, found = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=False,
            weights_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:
        if not Path(name).is_dir():
            raise DownloadError(name) from error
        # Our own reader says which file is at fault, and what to do about it.
        for file in sorted(Path(name).glob("*model*")):
            if file.suffix in SUFFIXES:
                read_weights(file)
        raise LemmaLensError(f"Cannot read the weights in {name}: {_gist(error)}") from error
    # transformers fills these gaps with random numbers and carries on.
    faults = [f"{key} is missing" for key in sorted(found["missing_keys"])]
    faults += [f"{key} has shape {tuple(got)}, not {tuple(want)}" for key, got, want in found["mismatched_keys"]]
    extra = sorted(key for key in found["unexpected_keys"] if not key.endswith((".attn.bias", ".masked_bias")))
    faults += [f"{key} has no place in the model" for key in extra]
    if faults:
        more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise LemmaLensError(f"The weights cannot be used: {'; '.join(faults[:8])}{more}. Export them again.")
    return source


def _bridged(source: Any) -> Any:
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    architecture = type(source).__name__
    try:
        with _quietly():
            source.set_attn_implementation("eager")
            model = build_bridge_from_module(source.eval(), architecture, hf_config=source.config)
    except (ValueError, KeyError, AttributeError, NotImplementedError) as error:
        raise LemmaLensError(f"TransformerLens's bridge cannot open a {architecture}: {_gist(error)}") from error
    model.metadata = {"source": {"format": f"{architecture} through TransformerLens's bridge"}}
    for name in ("forward", "run_with_cache", "run_with_hooks"):
        # Unlike a closure, a partial follows a deep copy of the model.
        setattr(model, name, functools.partial(_run_on_ids, model, name))
    return model.eval()


def _run_on_ids(model: Any, method: str, input: Any, *args: Any, **options: Any) -> Any:
    """The bridge takes every list for text; our other models take token ids in any array."""
    if isinstance(input, list | tuple | np.ndarray) and not any(isinstance(item, str) for item in input):
        input = checked_inputs(input, model.cfg.d_vocab, None, next(model.parameters()))
    return getattr(type(model), method)(model, input, *args, **options)


@contextmanager
def _quietly() -> Iterator[None]:
    """The libraries' load reports are replaced by our own checks."""
    control = transformers.utils.logging
    level = control.get_verbosity()
    control.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        control.set_verbosity(level)


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:240] or type(error).__name__
