"""What linear attention, and what any predictor, can reach on the markov task."""
