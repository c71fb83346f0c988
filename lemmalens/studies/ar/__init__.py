"""Attention against linear regression on AR series: the optimum, the probes of a model, and the study."""
