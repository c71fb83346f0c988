"""Hooked models, their checkpoints and their training."""
