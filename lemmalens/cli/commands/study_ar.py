"""`lemmalens study ar`."""

from pathlib import Path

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
from lemmalens.core.errors import require_choice
from lemmalens.core.parameters import build, parse_words


def study_ar(
    words: Words = None,
    out: Out = Path("runs/ar"),
    preset: Preset = "quick",
    seed: Seed = 0,
    workers: Workers = 1,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Test whether linear attention can match linear regression on AR series.

    It runs on three built-in processes, or on yours: phi=0.5,-0.3 n=50.
    """
    from lemmalens.studies.ar.presets import PRESETS, tasks_to_study
    from lemmalens.tasks.ar import AR

    require_choice("preset", preset, PRESETS)
    task = tasks_to_study(build(AR, parse_words(words), "ar"))[0] if words else None
    check_run_folder(out)

    from lemmalens.studies.ar import study

    emit_report(study.study_ar(task, preset, seed, workers, scheduler, out), out, as_json)


def register(commands: Commands) -> None:
    commands.study.command("ar")(study_ar)
