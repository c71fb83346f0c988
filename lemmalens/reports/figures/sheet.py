"""A figure laid out by hand, in points from its top left. matplotlib's layout engines would double the time."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.transforms import Affine2D

from lemmalens.reports.figures.fonts import advance
from lemmalens.reports.figures.palette import INK
from lemmalens.reports.wording import visible

# At this width, even SMALL text is 9 pixels high on a phone.
WIDTH = 340.0
SIZE, SMALL = 9.5, 8.5
LEADING = 1.25
Box = tuple[float, float, float, float]  # left, top, width, height


class Sheet:
    """`tiles` are the parts that a page may rearrange to fit a screen; `notes` say what could not be drawn."""

    def __init__(self, width: float, height: float) -> None:
        self.width, self.height = width, height
        self.figure = Figure(figsize=(width / 72, height / 72), dpi=72)
        self.points = Affine2D().scale(1, -1).translate(0, height)
        self.tiles: list[tuple[str, Box]] = []
        self.notes: list[str] = []
        self._backdrop: Axes | None = None

    def add(self, artist: Artist) -> None:
        artist.set_transform(self.points)
        self.figure.add_artist(artist)

    def text(self, x: float, y: float, text: str, size: float = SIZE, ha: str = "center", **style: Any) -> None:
        """Lines of text, centred on `y`. Lines are placed one by one, so that any font keeps them aligned."""
        lines = text.split("\n")
        for index, line in enumerate(lines):
            offset = size * (LEADING * (index - (len(lines) - 1) / 2) + 0.35)
            at = (x + offset, y) if style.get("rotation") else (x, y + offset)
            self.add(Text(*at, line, size=size, ha=ha, rotation_mode="anchor", **{"color": INK, **style}))

    def axes(self, box: Box) -> Axes:
        left, top, width, height = box
        bottom = self.height - top - height
        return self.figure.add_axes((left / self.width, bottom / self.height, width / self.width, height / self.height))

    def image(self, pixels: np.ndarray, box: Box) -> None:
        if self._backdrop is None:
            self._backdrop = self.axes((0, 0, self.width, self.height))
            self._backdrop.set_axis_off()
            self._backdrop.set(xlim=(0, self.width), ylim=(self.height, 0))
        left, top, width, height = box
        extent = (left, left + width, top + height, top)
        self._backdrop.imshow(pixels, extent=extent, interpolation="none", aspect="auto")


def blank(reason: str = "No data") -> Sheet:
    sheet = Sheet(WIDTH, 40)
    sheet.text(WIDTH / 2, 20, reason)
    return sheet


def width_of(text: str, size: float = SIZE) -> float:
    return size * max(sum(map(advance, line)) for line in text.split("\n"))


def height_of(text: str, size: float = SIZE) -> float:
    return size * LEADING * (text.count("\n") + 1) if text else 0.0


def shorten(text: str, width: float, size: float = SIZE) -> str:
    """One line that fits. The middle goes, since labels that start alike tend to end differently."""
    text = visible(text)
    keep = min(len(text), int(width))
    shown = text
    while keep > 1 and width_of(shown, size) > width:
        keep -= 1
        shown = text[: keep - keep // 2] + "…" + text[len(text) - keep // 2 :]
    return shown


def wrap(text: str, width: float, size: float = SIZE, lines: int = 3) -> str:
    done: list[str] = []
    for word in map(visible, text.split()):
        if done and (len(done) == lines or width_of(f"{done[-1]} {word}", size) <= width):
            done[-1] += f" {word}"
        else:
            done.append(word)
    return "\n".join(shorten(line, width, size) for line in done)
