"""Data, exact optima and classical baselines, in NumPy and SciPy."""
