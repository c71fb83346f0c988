"""A task's prompts as a NumPy `.npz` file, which opens with `numpy.load` and holds no pickle."""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from lemmalens.core.documents import to_json
from lemmalens.core.errors import LemmaLensError, require_range
from lemmalens.core.files import write_atomically
from lemmalens.tasks.base import Batch, Task

FORMAT_VERSION = 1
MAX_BYTES = 2**30
_HEADER = "lemmalens_dataset"


def write_dataset(path: Path, task: Task, count: int | None, seed: int) -> dict[str, np.ndarray]:
    """Store `count` sampled prompts, or every prompt if it is None. Returns the arrays."""
    _check_target(path)
    _check_size(task, count)
    batch = task.enumerate() if count is None else task.sample(count, np.random.default_rng(seed))
    header = {"task": task.name, "parameters": task.parameters(), "seed": None if count is None else seed}
    arrays: dict[str, Any] = _per_prompt(task, batch) | {
        "readout": task.readout,
        "format_version": np.array(FORMAT_VERSION),
        _HEADER: np.array(to_json(header, indent=None)),
    }
    for name, words in (("symbols", task.symbols), ("answers", task.answers)):
        if words is not None:
            arrays[name] = np.array(words)
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, **arrays)
    write_atomically(path, content.getvalue())
    return arrays


def _per_prompt(task: Task, batch: Batch) -> dict[str, np.ndarray]:
    optimum = {name: values for name, values in task.predictors(batch).items() if name == "bayes"}
    return {**batch.hidden, **optimum, "inputs": batch.inputs, "targets": batch.targets}


def _check_size(task: Task, count: int | None) -> None:
    if count is None:
        count = task.input_count or 0
    else:
        require_range("count", count, 1)
    each = sum(array.nbytes for array in _per_prompt(task, task.sample(1, np.random.default_rng(0))).values())
    if each * count > MAX_BYTES:
        raise LemmaLensError(
            f"A dataset may take {MAX_BYTES // 2**30} GiB, which is {MAX_BYTES // each:,} of these prompts; "
            "ask for fewer with --count, and use other seeds for more files."
        )


def _check_target(path: Path) -> None:
    if path.suffix != ".npz":
        raise LemmaLensError(f"A dataset is a NumPy archive, so {path} must end in .npz.")
    if not path.exists():
        return
    try:
        with zipfile.ZipFile(path) as archive:
            ours = f"{_HEADER}.npy" in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        ours = False
    if not ours:
        raise LemmaLensError(f"{path} exists and is not a lemmalens dataset; choose another name.")
