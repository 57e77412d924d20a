"""The timing samples of one benchmark case for each variant, and their statistics."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

WEFT_VARIANT = "weft"
# The plugin on its own PyTorch references. It is no alternative that a user would deploy.
REFERENCE_VARIANT = "reference"
# Above this spread, a median is too unstable for any ratio.
_MAX_SPREAD = 0.25
_MIN_DIFFERENCE = 0.01
# Called with the current step's description, the completed step count and the total.
ProgressCallback = Callable[[str, int, int], None]


@dataclass
class BenchmarkResult:
    section: str
    case: str
    unit: str
    samples: dict[str, list[float]]
    # The hardware's lower bound on the time.
    roofline: float | None = None

    def get_median(self, variant: str) -> float:
        return statistics.median(self.samples[variant])

    def get_spread(self, variant: str) -> float | None:
        """Half the interquartile range, as a fraction of the median."""
        if len(self.samples[variant]) < 2:
            return None
        low, median, high = statistics.quantiles(self.samples[variant], method="inclusive")
        return (high - low) / 2 / median

    @property
    def baseline(self) -> str:
        """The fastest other variant."""
        return min((name for name in self.samples if name != WEFT_VARIANT), key=self.get_median)

    @property
    def speedup(self) -> float:
        return self.get_median(self.baseline) / self.get_median(WEFT_VARIANT)

    @property
    def caveat(self) -> str | None:
        """Why `speedup` is no evidence of a gain or a loss, or None."""
        if self.baseline == REFERENCE_VARIANT:
            return "no alternative"
        actual, expected = self.get_spread(WEFT_VARIANT), self.get_spread(self.baseline)
        if actual is None or expected is None:
            return "one sample"
        if max(actual, expected) > _MAX_SPREAD:
            return "too noisy"
        is_noise = abs(self.speedup - 1) <= max(actual + expected, _MIN_DIFFERENCE)
        return "within noise" if is_noise else None

    def format_speedup(self) -> str:
        """The ratio is omitted where it would mislead."""
        if self.caveat in ("no alternative", "too noisy"):
            return self.caveat
        return f"{self.speedup:.2f}x {self.baseline}" + (f", {self.caveat}" if self.caveat else "")

    @property
    def roofline_fraction(self) -> float | None:
        return self.roofline and self.roofline / self.get_median(WEFT_VARIANT)

    def to_json(self) -> dict[str, Any]:
        return {
            "section": self.section,
            "case": self.case,
            "unit": self.unit,
            "samples": self.samples,
            "floor": self.roofline,
            "median": {variant: self.get_median(variant) for variant in self.samples},
            "spread": {variant: self.get_spread(variant) for variant in self.samples},
            "baseline": self.baseline,
            "speedup": self.speedup,
            "caveat": self.caveat,
            "share_of_limit": self.roofline_fraction,
        }
