"""JSON documents: strict on the way out, and versioned."""

import dataclasses
import json
import math
from collections.abc import Mapping
from enum import Enum
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any

from lemmalens.core.errors import LemmaLensError


def plain(value: Any) -> Any:
    """The value in JSON's types. Fractions become "a/b"; NaN and the infinities, which JSON lacks, become
    the strings "NaN", "Infinity" and "-Infinity", which `float` reads back."""
    if isinstance(value, Enum):
        return plain(value.value)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(float(value))
    if isinstance(value, Fraction | PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return [plain(item) for item in sorted(value, key=repr)]
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "tolist"):
        listed = value.tolist()
        # A long double stays itself under tolist.
        return plain(float(listed) if type(listed) is type(value) else listed)
    raise LemmaLensError(f"A {type(value).__name__} cannot be stored as JSON; use numbers, text, lists or dicts.")


def to_json(value: Any, indent: int | None = 2) -> str:
    return json.dumps(plain(value), indent=indent, allow_nan=False) + "\n"


def check_version(document: Any, path: Path, kind: str, newest: int) -> None:
    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise LemmaLensError(f"{path} is not a lemmalens {kind}: it names no format version.")
    if version > newest:
        raise LemmaLensError(
            f"{path} has {kind} format {version}, but this lemmalens reads up to {newest}; upgrade lemmalens."
        )


def read_document(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """A stored JSON object whose `format_version` is at most `newest`."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise LemmaLensError(f"Cannot read the {kind} {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise LemmaLensError(f"The {kind} {path} is damaged ({error}); restore it or make it again.") from error
    check_version(document, path, kind, newest)
    return document
