"""The options that `compile` and `audit` share."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from lemmalens.core.errors import LemmaLensError
from lemmalens.core.parameters import parse_words
from lemmalens.core.user_code import is_reference

ProgramName = Annotated[str, typer.Argument(metavar="PROGRAM", help="A library program, or path/to/file.py:name.")]
ProgramWords = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Program parameters.")]
Vocab = Annotated[str | None, typer.Option(help="Tokens, with commas. They are numbers if all of them look so.")]
MaxLen = Annotated[int | None, typer.Option(help="The most tokens in an input, not counting BOS or scratch.")]
Samples = Annotated[
    int | None, typer.Option(min=1, max=10**7, help="The most inputs to check; by default, sized by length.")
]


def _number(word: str) -> int | float | None:
    if re.fullmatch(r"[+-]?[0-9]{1,300}", word):
        return int(word)
    return float(word) if re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?", word) else None


def split_tokens(text: str, flag: str) -> list[str]:
    words = [word.strip() for word in text.split(",")]
    if not all(words):
        raise LemmaLensError(f"{flag} has an empty token in {text!r}; write it with single commas, as in a,b,c.")
    return words


def parse_vocab(text: str | None) -> list[Any] | None:
    if text is None:
        return None
    words = split_tokens(text, "--vocab")
    numbers = list(map(_number, words))
    tokens: list[Any] = list(words if None in numbers else numbers)
    if len(set(tokens)) < len(tokens):
        raise LemmaLensError(f"--vocab lists a token twice in {text!r}; list each once.")
    return tokens


def as_token(word: str, vocab: Sequence[Any]) -> Any:
    """The token that the word spells. It is read as a number unless the vocabulary is all text."""
    number = _number(word)
    if word in vocab or number is None or (vocab and all(isinstance(token, str) for token in vocab)):
        return next((token for token in vocab if str(token) == word), word)
    return next((token for token in vocab if token == number), number)


def parse_parameters(program: str, words: list[str] | None) -> dict[str, Any]:
    """A library program converts its own. A user's function gets numbers where the words look like numbers."""
    given = parse_words(words)
    if not is_reference(program):
        return dict(given)
    return {key: word if _number(word) is None else _number(word) for key, word in given.items()}


def command_line(name: str, program: str, words: list[str] | None, options: Mapping[str, Any]) -> str:
    """The line that repeats a run, without the options that were left at nothing."""
    flags = [[f"--{flag}"] if value is True else [f"--{flag}", str(value)] for flag, value in options.items() if value]
    return shlex.join(["lemmalens", name, program, *(words or []), *(word for flag in flags for word in flag)])
