"""What `ll.causes` adds to the functions that it gathers."""

import numpy as np
import pytest

import lemmalens as ll
from tests.models import writers

TASK, ENCODING = ll.task("markov-stream", length=5), ll.Encoding(tokens=[3, 4], bos=1)


def test_a_task_is_laid_out_by_its_encoding():
    model, batch = ll.load(writers.gpt2()), TASK.sample(6, np.random.default_rng(0))
    experiment = ll.causes.task_experiment(model, TASK, batch, ENCODING)
    assert experiment.inputs.tolist() == [[1, *row] for row in (batch.inputs + 3).tolist()]
    pattern = TASK.patterns(batch)["previous_token"]
    np.testing.assert_array_equal(ll.causes.model_pattern(model, TASK, pattern, ENCODING)[:, 1:, 1:], pattern)
    with pytest.raises(ll.LemmaLensError, match="pattern must be"):
        ll.causes.model_pattern(model, TASK, pattern[0])


def test_a_metric_of_one_s_own():
    model, tokens = ll.load(writers.gpt2()), [[0, 1, 2], [2, 1, 1]]
    metric = ll.causes.metric(lambda values, signs: signs * values[:, 0, 0], np.array([1, -1]), outputs=[2])
    wanted = model(tokens)[:, -1, 2].detach().numpy() * [1, -1]
    np.testing.assert_allclose(ll.causes.experiment(model, tokens, metric).measure(), wanted, atol=1e-5)
