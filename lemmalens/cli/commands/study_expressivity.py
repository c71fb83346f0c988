"""`lemmalens study expressivity`."""

from pathlib import Path
from typing import Annotated

import typer

from lemmalens.cli.shared import Commands, Json, Out, Preset, Scheduler, Seed, Workers, check_run_folder, emit_report
from lemmalens.core.errors import LemmaLensError

_PARTS = "counting, collapse, squashing, thought, padding, random-layers, simulation"


def expressivity(
    out: Out = Path("runs/expressivity"),
    model: Annotated[str | None, typer.Option(help="A checkpoint to test in GPT-2's place.")] = None,
    tokens: Annotated[str | None, typer.Option(help="Token ids to make its prompts of, such as 3,4,5.")] = None,
    automaton: Annotated[str | None, typer.Option(help="A transition table to compile, such as 0,1/1,0.")] = None,
    only: Annotated[str | None, typer.Option(help=f"Parts to run, with commas: {_PARTS}.")] = None,
    preset: Preset = "quick",
    seed: Seed = 0,
    workers: Workers = 1,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Test collapse, over-squashing, counting, chain of thought, random layers and simulated attention."""
    try:
        ids = None if tokens is None else tuple(map(int, tokens.split(",")))
    except ValueError:
        raise LemmaLensError(f"--tokens takes token ids with commas, such as 3,4,5, not {tokens!r}.") from None
    check_run_folder(out)

    from lemmalens.studies.expressivity.study import expressivity

    parts = only.split(",") if only else ()
    report = expressivity(
        preset, seed, workers, scheduler, out, model=model, tokens=ids, automaton=automaton, only=parts
    )
    emit_report(report, out, as_json)


def register(commands: Commands) -> None:
    commands.study.command("expressivity")(expressivity)
