"""Expressible against findable: a compiled solution beside what training reaches from random weights."""
