"""Reading from the final residual stream that an input has no answer, so that `run` does not make one up."""

import base64
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

_REASONS = {
    "raises": "the function of {name} raises on it",
    "predicate": "the predicate of {name} raises on it (rasp.Comparison does so on None)",
    "mixes": (
        "{name} selects several different values, and the model can only move one. If they are numbers and you want "
        "their mean, mark it rasp.numerical, or compile with this input in `check`"
    ),
    "sides": (
        "{name} selects several values, and it cannot average them since it runs in both self- and cross-attention. "
        "Keep its keys to one side with a Select on indices, or compile one stack with a prefix mask"
    ),
}


def pack_pairs(pairs: Bool[np.ndarray, "query key"]) -> str:
    return base64.b64encode(zlib.compress(np.packbits(pairs).tobytes())).decode()


def _unpack_pairs(packed: str, queries: int, keys: int) -> Bool[np.ndarray, "query key"]:
    data = zlib.decompressobj().decompress(base64.b64decode(packed), queries * keys // 8 + 1)
    return np.unpackbits(np.frombuffer(data, np.uint8), count=queries * keys).reshape(queries, keys).astype(bool)


def faults(
    truth: Mapping[str, Any],
    states: Float[np.ndarray, "batch pos d_model"],
    real: Bool[np.ndarray, "batch pos"],
    length: int,
) -> list[str]:
    """For each row, why it has no answer, or "". `real` marks the program's positions, at most `length`."""
    one_hot = {v["name"]: slice(v["dims"][0] + v["numerical"], v["dims"][1]) for v in truth["variables"]}
    found = [""] * len(states)
    for guard in reversed(truth["guards"]):
        read = [states[..., one_hot[name]] for name in guard["reads"]]
        if guard["kind"] == "raises":
            bad = read[0][..., 0] > 0.5
        elif guard["kind"] in ("mixes", "sides"):
            # The rarest value in a mixture has a weight of at least 1 / (2 length).
            bad = (np.abs(read[0] - (read[0] > 0.5)) > 0.25 / length).any(-1)
            # Two heads that each find a value write both in full.
            bad |= (read[0] > 0.5).sum(-1) > 1
        else:
            pairs = _unpack_pairs(guard["pairs"], read[0].shape[-1], read[1].shape[-1])
            queries, keys = (each.argmax(-1) for each in read)
            bad = (pairs[queries[:, :, None], keys[:, None, :]] & real[:, None, :]).any(-1)
        for row in np.flatnonzero((bad & real).any(-1)):
            found[row] = _REASONS[guard["kind"]].format(name=guard["name"])
    return found
