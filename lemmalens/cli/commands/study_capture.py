"""`lemmalens study capture`."""

from pathlib import Path
from typing import Annotated

import typer

from lemmalens.cli.shared import (
    Commands,
    Json,
    Out,
    Preset,
    Scheduler,
    Seed,
    Words,
    Workers,
    check_run_folder,
    emit_report,
)
from lemmalens.core.errors import LemmaLensError
from lemmalens.core.parameters import parse_words


def capture(
    task: Annotated[
        str | None, typer.Argument(metavar="[TASK]", help="A built-in task or file.py:name.  [default: four tasks]")
    ] = None,
    words: Words = None,
    sizes: Annotated[
        str | None, typer.Option(help="Sizes of TASK, the first to train at.  [default: 4,8,16,32]")
    ] = None,
    size_parameter: Annotated[str | None, typer.Option(help="The parameter of TASK that grows.  [default: n]")] = None,
    mask: Annotated[str | None, typer.Option(help="The attention mask for TASK.  [default: causal]")] = None,
    error: Annotated[float | None, typer.Option(help="Share of wrong answers to get below.  [default: 0.05]")] = None,
    seeds: Annotated[int | None, typer.Option(help="Runs at each size.  [default: by preset]")] = None,
    first_steps: Annotated[int | None, typer.Option(help="Budget at the first size.  [default: by preset]")] = None,
    steps: Annotated[int | None, typer.Option(help="Budget at each later size.  [default: by preset]")] = None,
    layers: Annotated[int | None, typer.Option(help="Depth.  [default: 2]")] = None,
    width: Annotated[int | None, typer.Option(help="Residual width.  [default: 32]")] = None,
    heads: Annotated[int | None, typer.Option(help="Heads a layer.  [default: 2]")] = None,
    out: Out = Path("runs/capture"),
    preset: Preset = "quick",
    seed: Seed = 0,
    workers: Workers = 1,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Test whether the samples needed at growing sizes follow a logarithm or a power law."""
    if task is None and (sizes or size_parameter or mask):
        raise LemmaLensError("--sizes, --size-parameter and --mask describe one task; name it, such as induction.")
    try:
        values = tuple(int(size) for size in (sizes or "4,8,16,32").split(","))
    except ValueError:
        raise LemmaLensError(f"--sizes takes whole numbers with commas, such as 8,16,32,64, not {sizes!r}.") from None
    check_run_folder(out)

    from lemmalens.studies.capture.plan import Experiment
    from lemmalens.studies.capture.study import capture

    mask = mask or ("full" if task == "reachability" else "causal")
    report = capture(
        Experiment(task, values, parse_words(words), mask, size_parameter or "n") if task else None,
        preset=preset,
        seed=seed,
        workers=workers,
        scheduler=scheduler,
        out=out,
        error=error,
        seeds=seeds,
        first_steps=first_steps,
        steps=steps,
        layers=layers,
        width=width,
        heads=heads,
    )
    emit_report(report, out, as_json)


def register(commands: Commands) -> None:
    commands.study.command("capture")(capture)
