"""Measurements of a model. Probes return plain data and draw nothing."""
