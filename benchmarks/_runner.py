"""Run topics, and lay their ratios out as a Markdown table."""

import multiprocessing
import os
import platform
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module, metadata
from pathlib import Path

from benchmarks.harness import Ratio
from lemmalens.core.errors import require_choice
from lemmalens.core.files import write_atomically

FOLDER = Path(__file__).parent
PAGE = FOLDER.parent / "docs" / "benchmarks.md"
START, END = "<!-- table: python -m benchmarks -->", "<!-- end of table -->"
HEADER = "| what | peer | ours | peer's | ratio | goal | met |\n|---|---|--:|--:|--:|--:|---|"


def topics() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("[a-z]*.py") if "\ndef measure(" in path.read_text())


def measure(topic: str) -> list[Ratio]:
    return import_module(f"benchmarks.{topic}").measure()


def row(ratio: Ratio) -> str:
    name = f"{ratio.name} ({ratio.note})" if ratio.note else ratio.name
    figures = (
        f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}" for figure in (ratio.ours, ratio.theirs, ratio.value)
    )
    ours, theirs, value = figures
    met = "yes" if ratio.value >= ratio.goal else "**no**"
    return (
        f"| {name} | {ratio.peer} | {ours} {ratio.unit} | {theirs} {ratio.unit} | {value} | {ratio.goal:.3g} | {met} |"
    )


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    processor = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformer-lens", "jax"))
    return f"Measured on {os.cpu_count()} cores ({processor}), Python {platform.python_version()}, {versions}."


def main(asked: list[str]) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    for topic in asked:
        require_choice("topic", topic, topics())
    print(HEADER)
    rows = []
    for topic in asked or topics():
        # A process each, so that one topic's imports and memory do not count in the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for ratio in pool.submit(measure, topic).result():
                rows.append(row(ratio))
                print(rows[-1], flush=True)
    if not asked:
        text = PAGE.read_text()
        table = "\n".join([START, HEADER, *rows, "", hardware(), END])
        write_atomically(PAGE, text.partition(START)[0] + table + text.partition(END)[2])
