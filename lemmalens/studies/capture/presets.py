"""A preset with a user's changes, and those changes as the words of a command."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from lemmalens.core.errors import require_choice

T = TypeVar("T")


def changed(presets: Mapping[str, T], name: str, **changes: Any) -> T:
    """A change that is None leaves the preset's value."""
    require_choice("preset", name, presets)
    preset: Any = presets[name]
    for key in changes:
        require_choice("setting", key, vars(preset))
    return dataclasses.replace(preset, **{key: value for key, value in changes.items() if value is not None})


def options(**values: Any) -> list[str]:
    given = {name: value for name, value in values.items() if value is not None}
    return [word for name, value in given.items() for word in (f"--{name.replace('_', '-')}", spelled(value))]


def spelled(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
