"""The induction study."""
