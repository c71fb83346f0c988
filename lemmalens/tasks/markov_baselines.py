"""Classical learners, fitted afresh on each prompt's example chains."""

import numpy as np
from jaxtyping import Float

from lemmalens.tasks.base import Batch


def classify(batch: Batch) -> dict[str, Float[np.ndarray, " batch"]]:
    """Each learner's label for each query, with scikit-learn's default settings."""
    from sklearn import config_context
    from sklearn.linear_model import LogisticRegression
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.svm import SVC

    neighbours = min(3, batch.inputs.shape[1] - 1)
    learners = {
        "logistic regression": LogisticRegression(),
        "SVM": SVC(),
        "3 nearest neighbours": KNeighborsClassifier(neighbours, algorithm="kd_tree"),
    }
    labels = {name: np.zeros(len(batch)) for name in learners}
    with config_context(assume_finite=True, skip_parameter_validation=True):
        for row, prompt in enumerate(batch.inputs):
            x, y = prompt[:-1, :-1], prompt[:-1, -1]
            for name, learner in learners.items():
                # A classifier refuses examples that all have one label.
                labels[name][row] = y[0] if (y == y[0]).all() else learner.fit(x, y).predict(prompt[-1:, :-1])[0]
    return labels
