"""Can a transformer undo a permutation? The limit, the constructions and trained models, side by side."""
