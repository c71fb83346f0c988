"""Attention masks, by the names that `--mask` takes."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool

from lemmalens.core.errors import LemmaLensError, require_range, unknown_name

_FORMS = {"full": "full", "causal": "causal", "prefix": "prefix:M", "window": "window:W", "band": "band:W"}


@dataclass(frozen=True)
class Mask:
    """Which keys s a query t may see. An encoder-decoder is two stacks, each with a mask of this kind.

    full: all. causal: s <= t. prefix:M: s <= t or s < M. window:W: t - W < s <= t. band:W: |s - t| < W.
    """

    kind: str
    size: int = 0

    @classmethod
    def parse(cls, text: str) -> "Mask":
        kind, colon, size = text.strip().partition(":")
        if kind not in _FORMS:
            raise unknown_name("mask", text, _FORMS.values())
        if not (size.isdecimal() if ":" in _FORMS[kind] else not colon):
            raise LemmaLensError(f"Write the mask {text!r} as {_FORMS[kind]}, with a whole number for a letter.")
        if kind in ("window", "band"):
            require_range(f"The width of a {kind} mask", int(size), 1)
        return cls(kind, int(size or 0))

    def __str__(self) -> str:
        return f"{self.kind}:{self.size}" if ":" in _FORMS[self.kind] else self.kind

    def allowed(self, length: int) -> Bool[np.ndarray, "query key"]:
        """True where the query may see the key."""
        query, key = np.arange(length)[:, None], np.arange(length)[None, :]
        match self.kind:
            case "full":
                return np.ones((length, length), dtype=bool)
            case "causal" | "prefix":
                return (key <= query) | (key < self.size)
            case "window":
                return (key <= query) & (key > query - self.size)
            case _:
                return abs(key - query) < self.size
