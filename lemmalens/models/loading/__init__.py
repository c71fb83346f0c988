"""Other people's checkpoints, opened as hooked models."""
