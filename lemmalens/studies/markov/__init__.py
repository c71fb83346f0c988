"""Markov chains in context: the optimum, recovered weights, and what trained models do."""
