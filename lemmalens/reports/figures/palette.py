"""Colours by role, from Okabe and Ito's set for colour-blind readers. Shape repeats what colour says."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.colors import to_hex, to_rgb

from lemmalens.reports.exhibits import Role, Series

INK, MUTED, RULE, MISSING = "#1c2127", "#59626d", "#e3e6ea", "#c8ccd2"
COLOURS: dict[Role, str] = {
    "optimum": "#222222",
    "construction": "#d55e00",
    "trained": "#0072b2",
    "baseline": "#009e73",
    "control": "#cc79a7",
}
DIVERGING = ("#40004b", "#9970ab", "#ffffff", "#5aae61", "#00441b")
_MARKERS = "os^Dv<P>Xph*"
_FIRST_MARKER: dict[Role, int] = {"trained": 0, "construction": 1, "baseline": 2, "optimum": 3, "control": 4}
_DASHES = ((), (5, 2), (1, 1.4), (6, 1.6, 1, 1.6), (2.5, 2.5), (5, 1.4, 1, 1.4, 1, 1.4))
_HATCHES = ("", "////", "", "....", "\\\\\\\\", "xxxx")


@dataclass(frozen=True)
class Look:
    colour: str
    marker: str
    dashes: Any
    hatch: str
    shares_role: bool


def looks(series: Sequence[Series]) -> list[Look]:
    """A look for each series: its role's colour, with its own shade, marker and dashes if the role is shared."""
    totals = Counter(one.role for one in series)
    seen: Counter[Any] = Counter()
    result = []
    for one in series:
        rank, total = seen[one.role], totals[one.role]
        step = seen[one.role, one.style]
        seen.update([one.role, (one.role, one.style)])
        if one.style == "dashed":
            dashes = _DASHES[1 + step % (len(_DASHES) - 1)]
        else:
            # Where a study dashes some lines of a role, dashes have a meaning, and the others stay solid.
            any_dashed = any(other.role == one.role and other.style == "dashed" for other in series)
            dashes = () if any_dashed else _DASHES[step % len(_DASHES)]
        marker = _MARKERS[(_FIRST_MARKER[one.role] + rank) % len(_MARKERS)]
        hatch = _HATCHES[rank % len(_HATCHES)] if total > 2 else ""
        result.append(Look(_shade(one.role, rank, total), marker, (0, dashes) if dashes else "-", hatch, total > 1))
    return result


def ramp(role: Role) -> tuple[str, ...]:
    """Evenly spaced stops from white to the role's darkest."""
    colour = COLOURS[role]
    if role == "optimum":
        return "#ffffff", colour
    return "#ffffff", _mix(colour, 0.52), colour, _mix(colour, -0.42)


def paint(shares: np.ndarray, stops: Sequence[str]) -> np.ndarray:
    """RGB bytes for shares of the way along the stops; NaN is grey."""
    levels = np.array([to_rgb(stop) for stop in stops])
    places = np.linspace(0, 1, len(stops))
    colours = np.stack([np.interp(shares, places, channel) for channel in levels.T], axis=-1)
    colours[np.isnan(shares)] = to_rgb(MISSING)
    return np.rint(255 * colours).astype(np.uint8)


def _shade(role: Role, rank: int, total: int) -> str:
    darkest = 0.0 if total <= 2 or role == "optimum" else -0.5
    return _mix(COLOURS[role], float(np.linspace(darkest, 0.45, total)[rank]))


def _mix(colour: str, amount: float) -> str:
    """Towards white if `amount` is positive, towards black if it is negative."""
    red, green, blue = ((1 - abs(amount)) * channel + max(amount, 0) for channel in to_rgb(colour))
    return to_hex((red, green, blue))
