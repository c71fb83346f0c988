"""`lemmalens study permutation`."""

from pathlib import Path

from lemmalens.cli.shared import Commands, Json, Out, Preset, Scheduler, Seed, Workers, check_run_folder, emit_report


def permutation(
    out: Out = Path("runs/permutation"),
    preset: Preset = "quick",
    seed: Seed = 0,
    workers: Workers = 1,
    scheduler: Scheduler = None,
    as_json: Json = False,
) -> None:
    """Show that no causal decoder inverts a permutation, and which architectures do."""
    check_run_folder(out)

    from lemmalens.studies.permutation.study import permutation

    emit_report(permutation(preset, seed, workers, scheduler, out), out, as_json)


def register(commands: Commands) -> None:
    commands.study.command("permutation")(permutation)
