"""The figures' font: its widths, and a small copy that is quick to embed."""

import atexit
import tempfile
from functools import cache
from pathlib import Path

import matplotlib
from fontTools import subset
from fontTools.ttLib import TTFont
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

_PATH = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
_COMMON = frozenset([*map(chr, range(32, 127)), *"−–×·…→←≤≥±∞⁻⁰¹²³⁴⁵⁶⁷⁸⁹αβγδεθλμσφ‘’“”"])


@cache
def advance(char: str) -> float:
    """In ems. What the font lacks is mostly East Asian, and one em wide."""
    if not _font().get_char_index(ord(char)):
        return 1.0
    return _font().load_char(ord(char)).linearHoriAdvance / 65536 / 100


def use_small_copy(figure: Figure) -> None:
    """Cutting the whole font down for each PDF takes twice as long as drawing the figure."""
    texts = [artist for artist in figure.artists if isinstance(artist, Text)]
    if all(_COMMON.issuperset(text.get_text()) for text in texts):
        if not _small_copy().exists():  # A notebook can outlive its temporary files.
            _small_copy.cache_clear()
        for text in texts:
            text.get_fontproperties().set_file(_small_copy())


@cache
def _font() -> FT2Font:
    font = FT2Font(str(_PATH))
    font.set_size(100, 72)
    return font


@cache
def _small_copy() -> Path:
    subsetter = subset.Subsetter(subset.Options(drop_tables=["GSUB", "GPOS", "GDEF", "MATH", "FFTM"], hinting=False))
    subsetter.populate(text="".join(_COMMON))
    try:
        with (
            TTFont(_PATH, recalcTimestamp=False) as font,
            tempfile.NamedTemporaryFile(suffix=".ttf", delete=False) as file,
        ):
            atexit.register(Path(file.name).unlink, missing_ok=True)
            subsetter.subset(font)
            font.save(file)
    except OSError:
        return _PATH
    return Path(file.name)
