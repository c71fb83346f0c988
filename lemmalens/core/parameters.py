"""`key=value` words, and building a dataclass from them or from Python values."""

import dataclasses
import numbers
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from lemmalens.core.errors import LemmaLensError, require_choice

T = TypeVar("T")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_WANTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "none"}


def parse_words(words: Iterable[str] | None) -> dict[str, str]:
    values: dict[str, str] = {}
    for word in words or ():
        key, equals, value = word.partition("=")
        if not (key and equals):
            raise LemmaLensError(f"Write the parameter {word!r} as key=value, with no spaces, such as n=4.")
        if key in values:
            raise LemmaLensError(f"The parameter {key!r} is given twice; keep one.")
        values[key] = value
    return values


def build(cls: type[T], values: Mapping[str, Any], owner: str) -> T:
    """An instance of a dataclass, each value converted to its field's type. Lists may be "1,2,3"."""
    fields = {field.name: field for field in dataclasses.fields(typing.cast(Any, cls)) if field.init}
    hints = typing.get_type_hints(cls)
    converted = {}
    for key, value in values.items():
        require_choice(f"{owner} parameter", key, fields)
        try:
            converted[key] = _convert(value, hints[key])
        except (TypeError, ValueError, KeyError, OverflowError):
            raise LemmaLensError(f"{key} must be {_describe(hints[key])}, but is {value!r}.") from None
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise LemmaLensError(f"{owner} needs the parameter {name}: {_describe(hints[name])}.")
    return cls(**converted)


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        if type(None) in arguments and (value is None or str(value).lower() in ("none", "null")):
            return None
        for option in arguments:
            try:
                return _convert(value, option)
            except (TypeError, ValueError, KeyError):
                continue
        raise ValueError(value)
    if origin is tuple:
        items = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
        return tuple(_convert(item, arguments[0]) for item in items)
    if hint is bool:
        return _TRUTH[str(value).lower()]
    if hint in (int, float):
        if isinstance(value, bool) or (hint is int and not isinstance(value, str | numbers.Integral)):
            raise TypeError(value)
        return hint(value)
    if hint in (str, type(None)) and not isinstance(value, hint):
        raise TypeError(value)
    return value


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple:
        return f"a list with commas, each item {_describe(arguments[0])}"
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(_describe, arguments))
    return _WANTED.get(hint, str(hint))
