"""Verdicts, errors, intervals, masks, atomic files and progress."""
