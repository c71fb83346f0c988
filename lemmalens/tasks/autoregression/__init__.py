"""What is known exactly about AR(p) series: the process, the moments of attention's features, and the optima."""
