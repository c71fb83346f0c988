"""Exhibits drawn with matplotlib. Lengths are in points."""
