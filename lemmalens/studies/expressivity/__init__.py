"""Further limits and constructions from the literature, each as a claim that a run can test."""
