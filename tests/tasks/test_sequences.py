import numpy as np
import pytest

import lemmalens as ll
from lemmalens.certificates.definitions import Definition
from lemmalens.tasks import permutation, sequences


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("copy", [2, 0, 2, 1]),
        ("reverse", [1, 2, 0, 2]),
        ("sort", [0, 1, 2, 2]),
        ("rotate", [0, 2, 1, 2]),
        ("histogram", [2, 1, 2, 1]),
        ("prefix-sum", [2, 2, 1, 2]),
        ("total-sum", [2]),
    ],
)
def test_worked_example(name, expected):
    task = ll.task(name, n=4, v=3, scratch=2)
    batch = task.batch_of(np.array([[2, 0, 2, 1]]))
    assert [task.symbols[token] for token in batch.inputs[0]] == ["2", "0", "2", "1", "_", "_"]
    assert [int(task.answers[code]) for code in batch.targets[0]] == expected
    assert task.readout.tolist() == list(range(6 - len(expected), 6))
    assert task.losses(task.predictors(batch)["bayes"], batch).max() == 0


@pytest.mark.parametrize(
    "task",
    [cls(n=3, v=3) for cls in sequences.TASKS]
    + [cls(n=3, v=2, order=order) for cls in permutation.TASKS for order in permutation.ORDERS],
    ids=str,
)
def test_the_checkers_define_each_task_alike(task):
    parameters = {key: value for key, value in task.parameters().items() if key != "scratch"}
    definition, batch = Definition({"name": task.name, "parameters": parameters}), task.enumerate()
    assert len(np.unique(batch.inputs, axis=0)) == task.input_count
    for tokens, targets in zip(batch.inputs, batch.targets, strict=True):
        assert definition.targets([task.symbols[token] for token in tokens]) == targets.tolist()


def test_too_many_inputs_are_not_listed():
    with pytest.raises(ll.LemmaLensError, match="smaller n"):
        ll.task("sort", n=100).enumerate()


def test_data_writes_a_sequence_task(cli):
    assert cli("data histogram n=5 v=3 --count 7 --out h.npz").status == 0
    assert np.load("h.npz")["targets"].shape == (7, 5)
