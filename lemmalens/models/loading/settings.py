"""What a checkpoint's shapes cannot tell, and so its own configuration or the user must."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from lemmalens.core.errors import LemmaLensError, require_choice, require_positive, require_range
from lemmalens.core.masks import Mask
from lemmalens.models.config import ACTIVATIONS

NORMALIZATIONS = ("LN", "LNPre", "none")
ACTIVATION_ALIASES = {
    "gelu_pytorch_tanh": "gelu_new",
    "gelu_fast": "gelu_new",
    "gelu_accurate": "gelu_new",
    "gelu_python_tanh": "gelu_new",
    "gelu_python": "gelu",
    "swish": "silu",
}
_TYPES = {"heads": (Integral, "a whole number"), "attention_scale": (Real, "a number"), "mask": (str, "text")}


@dataclass(frozen=True)
class Settings:
    """None is "not said". Attention scores are divided by `attention_scale`."""

    heads: int | None = None
    activation: str | None = None
    normalization: str | None = None
    mask: str | None = None
    attention_scale: float | None = None

    def __post_init__(self) -> None:
        if self.heads is not None:
            require_range("--heads", self.heads, 1)
        if self.activation is not None:
            require_choice("activation", self.activation, ACTIVATIONS)
        if self.normalization is not None:
            require_choice("normalization", self.normalization, NORMALIZATIONS)
        for mask in () if self.mask is None else self.mask.split(","):
            Mask.parse(mask)
        if self.attention_scale is not None:
            require_positive("--attention-scale", self.attention_scale)

    @property
    def masks(self) -> str | tuple[str, ...] | None:
        """One mask, or from a list with commas one for each layer."""
        return tuple(self.mask.split(",")) if self.mask and "," in self.mask else self.mask

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Settings":
        for name in keywords:
            require_choice("option", name, [field.name for field in dataclasses.fields(cls)])
        for name, (kind, wanted) in _TYPES.items():
            if (value := keywords.get(name)) is not None and not isinstance(value, kind):
                raise LemmaLensError(f"{name} must be {wanted}, but is {value!r}.")
        return cls(**keywords)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}

    def require_same_as(self, cfg: Any) -> None:
        """A model that states its own configuration is never changed, so a flag may only repeat it."""
        fields = {"heads": "n_heads", "activation": "act_fn", "normalization": "normalization_type", "mask": "mask"}
        stated = {name: getattr(cfg, fields.get(name, "attn_scale"), None) for name in self.given()}
        if flags := [flag(name) for name, value in self.given().items() if stated[name] != value]:
            raise LemmaLensError(f"This model states its own, different configuration; leave out {', '.join(flags)}.")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def ask_for(unknown: Mapping[str, str]) -> None:
    """Refuse to go on without these settings; each maps to a hint."""
    if unknown:
        wanted = " and ".join(f"{flag(name)} ({hint})" for name, hint in unknown.items())
        keywords = ", ".join(f"{name}=..." for name in unknown)
        raise LemmaLensError(f"The weights do not tell everything: give {wanted}; in Python, {keywords}.")


def agreed_heads(stored: Any, given: int | None) -> int | None:
    if stored is not None and (not isinstance(stored, int) or stored < 1):
        raise LemmaLensError(f"The checkpoint's configuration gives {stored!r} heads; repair it.")
    if None not in (stored, given) and stored != given:
        raise LemmaLensError(f"The checkpoint has {stored} heads, not {given}; leave out --heads.")
    return stored or given
