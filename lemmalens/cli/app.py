"""The `lemmalens` command. Exit status: 0 done, 1 a failed `verify` or `audit`, 2 bad input."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Annotated

import typer

from lemmalens import __version__
from lemmalens.cli import commands as command_modules
from lemmalens.cli.shared import Commands, emit, results_stream
from lemmalens.core.errors import LemmaLensError
from lemmalens.core.progress import showing_progress


def _group(description: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def _print_version(asked: bool) -> None:
    if asked:
        emit(False, {}, f"lemmalens {__version__}")
        raise typer.Exit


def build_app() -> typer.Typer:
    commands = Commands(
        root=_group("What a transformer can compute, what it cannot, and what a trained one does."),
        study=_group("Run a built-in study and write its report."),
        optimum=_group("Compute the best that any model of a kind can reach."),
    )

    @commands.root.callback()
    def start(
        context: typer.Context,
        version: Annotated[
            bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
        ] = False,
    ) -> None:
        if "--help" not in context.obj:
            context.with_resource(redirect_stdout(sys.stderr))
        context.with_resource(showing_progress())

    for module in pkgutil.iter_modules(command_modules.__path__):
        importlib.import_module(f"{command_modules.__name__}.{module.name}").register(commands)
    commands.root.add_typer(commands.study, name="study")
    commands.root.add_typer(commands.optimum, name="optimum")
    return commands.root


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    token = results_stream.set(sys.stdout)
    try:
        build_app()(args=list(arguments), prog_name="lemmalens", obj=list(arguments))
    except SystemExit as stop:
        return int(stop.code or 0)
    except LemmaLensError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except MemoryError:
        print("Error: This needs more memory than the machine has; choose smaller sizes.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        results_stream.reset(token)
    return 0


def main() -> None:
    sys.exit(run(sys.argv[1:]))
