"""Attention patterns, small enough to send: rounded to fixed decimals, then deflated.

Rounding in decimal, not in binary, is what lets the viewer show the model's own value to every digit it prints.
"""

import base64
import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

MAX_VALUES = 100_000_000
_FEW_VALUES = 500_000
_NAN, _INFINITY = -32768, 32767


@dataclass(frozen=True)
class Packed:
    """`data` is base64 of zlib of 16-bit integers, value * 10**decimals: all low bytes, then all high bytes."""

    shape: tuple[int, ...]
    decimals: int
    data: str

    @classmethod
    def of(cls, values: ArrayLike) -> "Packed":
        array = np.asarray(values, dtype=float)
        if array.size > MAX_VALUES:
            raise ValueError(f"it has {array.size:,} attention weights, and a report holds {MAX_VALUES:,} a prompt")
        largest = float(np.abs(array[np.isfinite(array)]).max(initial=0)) or 1.0
        digits = 4 if array.size <= _FEW_VALUES else 3
        # Integers up to 30,000 fit, so a weight just over 1 costs no digit.
        decimals = min(digits - math.ceil(math.log10(largest) - math.log10(3)), 20)
        integers = np.nan_to_num(np.rint(array * 10.0**decimals), nan=_NAN, posinf=_INFINITY, neginf=-_INFINITY)
        planes = integers.astype("<i2").ravel().view(np.uint8).reshape(-1, 2).T
        deflate = zlib.compressobj(strategy=zlib.Z_RLE)
        data = deflate.compress(planes.tobytes()) + deflate.flush()
        return cls(array.shape, decimals, base64.b64encode(data).decode())

    def integers(self) -> np.ndarray:
        count = math.prod(self.shape)
        if not 0 < count <= MAX_VALUES or not isinstance(self.decimals, int) or not -310 < self.decimals <= 20:
            raise ValueError("its attention weights have an impossible size")
        inflate = zlib.decompressobj()
        try:
            raw = inflate.decompress(base64.b64decode(self.data, validate=True), 2 * count + 1)
        except zlib.error as error:
            raise ValueError("its attention weights do not unpack") from error
        if len(raw) != 2 * count or not inflate.eof:
            raise ValueError("its attention weights do not match their shape")
        return np.frombuffer(raw, np.uint8).reshape(2, -1).T.copy().view("<i2").reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        integers = self.integers()
        values = integers / 10.0**self.decimals
        values[integers == _NAN] = np.nan
        values[integers == _INFINITY] = np.inf
        values[integers == -_INFINITY] = -np.inf
        return values.astype(dtype or float, copy=False)
