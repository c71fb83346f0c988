"""Tasks by name. A built-in task is any module of this package that lists its classes in `TASKS`."""

import dataclasses
import functools
import importlib
import pkgutil
from pathlib import Path
from typing import Any

from lemmalens.core.errors import LemmaLensError, require_choice
from lemmalens.core.parameters import build
from lemmalens.core.user_code import is_reference, load_reference
from lemmalens.tasks.base import Task


@functools.cache
def built_in_tasks() -> dict[str, type[Task]]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = [importlib.import_module(f"{__package__}.{name}") for name in names]
    found = {cls.name: cls for module in modules for cls in getattr(module, "TASKS", ())}
    return dict(sorted(found.items()))


def task(name: str, /, **parameters: Any) -> Task:
    """A built-in task by name, or the user's `Task` as "path/to/file.py:name"."""
    if not is_reference(name):
        require_choice("task", name, built_in_tasks())
        return build(built_in_tasks()[name], parameters, name)
    found = load_reference(name)
    if isinstance(found, Task):
        cls, parameters = type(found), {**found.parameters(), **parameters}
    elif isinstance(found, type) and issubclass(found, Task):
        cls = found
    else:
        raise LemmaLensError(f"{name} is a {type(found).__name__}, not a task; subclass lemmalens.Task.")
    if cls.__abstractmethods__:
        raise LemmaLensError(f"The task {name} must define {', '.join(sorted(cls.__abstractmethods__))}.")
    if dataclasses.is_dataclass(cls):
        return build(cls, parameters, name)
    if parameters:
        raise LemmaLensError(f"The task {name} takes no parameters; make it a dataclass whose fields they are.")
    return found if isinstance(found, Task) else cls()
