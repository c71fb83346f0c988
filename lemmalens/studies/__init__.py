"""One module per question: each joins tasks, models, constructions and probes into claims."""
