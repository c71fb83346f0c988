"""Checkers that re-check a certificate with no search, sharing no code with what found it."""
