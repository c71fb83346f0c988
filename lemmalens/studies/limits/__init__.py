"""The limits of an architecture on a task."""

from lemmalens.studies.limits.study import limits

__all__ = ["limits"]
