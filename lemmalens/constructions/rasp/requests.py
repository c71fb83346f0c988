"""What the caller asked for: a program, by object, name or file, with its defaults filled in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tracr.rasp import rasp

from lemmalens.constructions.rasp import library
from lemmalens.constructions.rasp.setting import Setting, make_setting
from lemmalens.core.errors import LemmaLensError
from lemmalens.core.parameters import build
from lemmalens.core.user_code import is_reference, load_reference
from lemmalens.tasks.base import Task


@dataclass(frozen=True)
class Request:
    name: str
    expression: rasp.SOp
    setting: Setting
    task: Task | None


def resolve(
    program: Any,
    vocab: Any = None,
    max_len: int | None = None,
    architecture: str | None = None,
    mask: Any = None,
    scratch: int = 0,
    source_length: int | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> Request:
    if isinstance(mask, str) and mask == "encoder-decoder":
        architecture, mask = mask, None
    parameters = dict(parameters or {})
    if isinstance(program, str) and not is_reference(program):
        scratch = build(_Scratch, {"scratch": parameters.pop("scratch", scratch)}, program).scratch
        offered = {"vocab": vocab, "max_len": max_len, "scratch": scratch}
        found = library.fitted(program, parameters, offered)
        if architecture == "encoder-decoder" and found.slots and not scratch:
            scratch = found.slots
            found = library.fitted(program, parameters, offered | {"scratch": scratch})
        name = program
    else:
        found = _users_program(program, parameters)
        name = program.rpartition(":")[2] if isinstance(program, str) else str(getattr(found.expression, "name", ""))
    vocab = found.vocab if vocab is None else vocab
    max_len = found.max_len if max_len is None else max_len
    if missing := [key for key, value in (("vocab", vocab), ("max_len", max_len)) if value is None]:
        flags = " and ".join(f"--{key.replace('_', '-')}" for key in missing)
        raise LemmaLensError(
            f"This program has no default {' or '.join(missing)}; give {' and '.join(missing)} ({flags})."
        )
    if architecture is None:
        architecture = found.architecture if mask is None else "encoder" if str(mask) == "full" else "decoder"
    setting = make_setting(vocab, max_len, architecture, mask, scratch or found.scratch, source_length)
    if found.task and (setting.max_len < found.task.length or not set(found.vocab or ()) <= set(setting.vocab)):
        raise LemmaLensError(
            f"{name} needs max_len {found.task.length} and the tokens {', '.join(found.vocab or ())}; "
            "leave out vocab and max_len, and size it with its parameters."
        )
    return Request(name, found.expression, setting, found.task)


@dataclass(frozen=True)
class _Scratch:
    scratch: int


def _users_program(program: Any, parameters: dict[str, Any]) -> library.Program:
    found = load_reference(program) if isinstance(program, str) else program
    if callable(found) and not isinstance(found, rasp.RASPExpr):
        name = getattr(found, "__name__", "the program")
        try:
            found = found(**parameters)
        except Exception as error:
            raise LemmaLensError(
                f"Calling {name} raised {type(error).__name__}: {error}. A program is an S-Op of tracr.rasp, or a "
                "function that returns one; give its arguments as parameters."
            ) from error
    elif parameters:
        raise LemmaLensError(f"This program takes no parameters, but was given {', '.join(parameters)}.")
    return found if isinstance(found, library.Program) else library.Program(found)
