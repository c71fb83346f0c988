"""Algorithmic capture: how the samples needed to keep solving a task grow with its size."""
