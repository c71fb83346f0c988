"""The range and ticks of an axis, whatever values it is given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator

from lemmalens.reports.wording import number

# Beyond this, ranges and margins overflow.
_LARGEST = 1e150
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    log: bool
    ticks: list[float]
    labels: list[str]

    @classmethod
    def of(cls, columns: Sequence[np.ndarray], log: bool, from_zero: bool = False, ticks: int = 6) -> "Scale":
        """A log scale with no positive value to show becomes linear."""
        values = np.concatenate([np.empty(0), *columns])
        log = log and bool(drawable(values, True).any())
        values = values[drawable(values, log)]
        if log:
            return cls._logarithmic(values, from_zero, ticks)
        if from_zero or not len(values):
            values = np.append(values, 0.0)
        low, high = float(values.min()), float(values.max())
        whole = high - low >= 1 and bool((values == np.rint(values)).all()) and not from_zero
        flat = high - low <= max(1e-9 * abs(high), 1 / _LARGEST)
        margin = (0.1 * abs(high) if abs(high) > 1 / _LARGEST else 1.0) if flat else 0.04 * (high - low)
        low, high = (0.0 if from_zero and low == 0 else low - margin), high + margin
        return cls(low, high, False, *_even_ticks(low, high, ticks, whole))

    @classmethod
    def _logarithmic(cls, values: np.ndarray, from_zero: bool, count: int) -> "Scale":
        first, last = math.log10(values.min()), math.log10(values.max())
        margin = 0.04 * (last - first) if last - first > 1e-6 else 0.5
        low, high = 10 ** (first - margin - 0.5 * from_zero), 10 ** (last + margin)
        distinct = np.unique(values)
        few_whole = 1 < len(distinct) <= 9 and (distinct == np.rint(distinct)).all() and high < 1e5
        if few_whole and np.diff(np.log10(distinct)).min() > 0.1 * (last - first):
            return cls(low, high, True, distinct.tolist(), [f"{value:.0f}" for value in distinct])
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        for steps in ((1,), (1, 3), (1, 2, 5)):
            ticks = [step * 10.0**power for power in powers for step in steps if low <= step * 10.0**power <= high]
            if len(ticks) >= 3:
                ticks = ticks[:: math.ceil(len(ticks) / (count + 1))]
                plain = ticks[0] >= 1e-3 and ticks[-1] < 1e5
                return cls(low, high, True, ticks, [f"{tick:g}" if plain else _power(tick) for tick in ticks])
        return cls(low, high, True, *_even_ticks(low, high, count - 1, False))

    def shown(self, values: np.ndarray) -> np.ndarray:
        """NaN in place of what has no place on this axis."""
        return np.where(drawable(values, self.log), values, np.nan)

    def clipped(self, ends: np.ndarray) -> np.ndarray:
        """An interval with an end off the scale runs to the edge."""
        return np.clip(ends, self.low, self.high)


def drawable(values: np.ndarray, log: bool) -> np.ndarray:
    return (np.abs(values) < _LARGEST) & (values > (1 / _LARGEST if log else -np.inf))


def label(value: float, digits: int = 3) -> str:
    return number(value, digits).replace("-", "−").replace("inf", "∞").replace("nan", "NaN")


def _even_ticks(low: float, high: float, count: int, whole: bool) -> tuple[list[float], list[str]]:
    locator = MaxNLocator(count, steps=[1, 2, 5, 10], integer=whole)
    # The locator takes a range of tiny numbers for an empty one.
    unit = 1.0 if whole else 10.0 ** math.floor(math.log10(high - low))
    ticks = [float(tick) * unit for tick in locator.tick_values(low / unit, high / unit)]
    step = ticks[1] - ticks[0]
    ticks = [0.0 if abs(tick) < 1e-6 * step else tick for tick in ticks if low <= tick <= high]
    decimals, largest = max(0, -math.floor(math.log10(step) + 1e-6)), max(abs(low), abs(high))
    if 1e-3 <= largest < 1e6:
        return ticks, [f"{tick:.{decimals}f}".replace("-", "−") for tick in ticks]
    return ticks, [label(tick, 2 + math.ceil(math.log10(largest / step))) for tick in ticks]


def _power(value: float) -> str:
    factor, exponent = f"{value:.0e}".split("e")
    return ("" if factor == "1" else f"{factor}×") + "10" + str(int(exponent)).translate(_RAISED)
