import itertools
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lemmalens as ll


def log_evidence(chain, states, order, alpha):
    """The chain's probability with the kernel integrated out, up to a constant."""
    grams = Counter(tuple(chain[i : i + order + 1]) for i in range(len(chain) - order))
    total = 0
    for context in itertools.product(range(states), repeat=order):
        counts = [grams[*context, state] + alpha for state in range(states)]
        total += sum(map(math.lgamma, counts)) - math.lgamma(sum(counts))
    return total


@given(st.integers(2, 3), st.integers(1, 3), st.sampled_from([0.3, 1.0, 2.5]), st.integers(0, 99))
def test_bayes_is_the_ratio_of_marginal_likelihoods(states, order, alpha, seed):
    task = ll.task("markov-stream", states=states, order=order, alpha=alpha, length=14)
    batch = task.sample(1, np.random.default_rng(seed))
    chain, bayes = batch.inputs[0].tolist(), task.predictors(batch)["bayes"][0]
    for t in range(task.length):
        odds = np.exp([log_evidence([*chain[: t + 1], state], states, order, alpha) for state in range(states)])
        assert bayes[t] == pytest.approx(odds / odds.sum())


@pytest.mark.parametrize(("states", "order", "alpha"), [(2, 1, 1.0), (3, 2, 0.5), (7, 3, 0.05)])
def test_samples_follow_the_bayes_predictor(states, order, alpha):
    task = ll.task("markov-stream", states=states, order=order, alpha=alpha, length=60)
    batch = task.sample(1500, np.random.default_rng(0))
    predictors = task.predictors(batch)
    losses = {name: task.losses(guess, batch).mean(1) for name, guess in predictors.items()}
    entropy = -(predictors["bayes"] * np.log(predictors["bayes"])).sum(-1).mean(1)
    surprise = ll.Interval.of_mean(losses["bayes"] - entropy, level=0.999)
    assert surprise.low < 0 < surprise.high
    assert min(losses, key=lambda name: losses[name].mean()) == "bayes"


def test_induction_attends_to_what_followed_the_current_state():
    task = ll.task("markov-stream", length=5)
    chain = np.array([[0, 1, 0, 0, 1]])
    pattern = task.patterns(ll.Batch(chain, chain))["induction"][0]
    assert pattern.tolist() == [[0] * 5, [0] * 5, [0, 1, 0, 0, 0], [0, 0.5, 0, 0.5, 0], [0, 0, 1, 0, 0]]
