"""What a transformer can compute, what it cannot, and what a trained one does.

The names listed here are the whole public surface. Each is imported on first use, since torch takes seconds.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "Batch": "tasks.base",
    "Claim": "core.claims",
    "Interval": "core.intervals",
    "LemmaLensError": "core.errors",
    "Report": "reports.report",
    "Task": "tasks.base",
    "Verdict": "core.claims",
    "compile": "constructions.rasp.compiling",
    "from_tracr": "constructions.rasp.stock",
    "limits": "studies.limits",
    "load": "studies.loading",
    "probe": "studies.probe",
    "task": "tasks.registry",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lemmalens' has no attribute {name!r}")
    return getattr(import_module(f"lemmalens.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
