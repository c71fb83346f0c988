"""Interventions: what happens to a metric when heads, paths or patterns are replaced."""

from lemmalens.probes.causes.attribution import attribute_outputs
from lemmalens.probes.causes.circuits import Circuit, find_circuit, run_circuit
from lemmalens.probes.causes.experiments import Experiment, experiment, intervene, task_experiment
from lemmalens.probes.causes.metrics import Metric, logit_difference
from lemmalens.probes.causes.patching import attribute_each_head, patch, patch_each_head
from lemmalens.probes.causes.paths import patch_path
from lemmalens.probes.causes.patterns import level_pattern, level_patterns, put_pattern
from lemmalens.probes.causes.replacements import mean_outputs, outputs_on, resampled_outputs

__all__ = [
    "Circuit",
    "Experiment",
    "Metric",
    "attribute_each_head",
    "attribute_outputs",
    "experiment",
    "find_circuit",
    "intervene",
    "level_pattern",
    "level_patterns",
    "logit_difference",
    "mean_outputs",
    "outputs_on",
    "patch",
    "patch_each_head",
    "patch_path",
    "put_pattern",
    "resampled_outputs",
    "run_circuit",
    "task_experiment",
]
