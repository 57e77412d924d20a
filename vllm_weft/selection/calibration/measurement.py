"""Paired timings, and the token range in which they show a gain. `vllm-weft tune` shares these."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# A smaller speedup or slowdown is insignificant, even if it is consistent.
_MIN_SPEEDUP = 1.01


@dataclass
class Measurement:
    """The latencies at one token count. The two lists are paired by round."""

    num_tokens: int
    disabled_ms: list[float]
    enabled_ms: list[float]

    @property
    def speedup_quartiles(self) -> list[float]:
        return statistics.quantiles(
            a / b for a, b in zip(self.disabled_ms, self.enabled_ms, strict=True)
        )

    @property
    def speedup(self) -> float:
        return self.speedup_quartiles[1]

    @property
    def gain(self) -> float:
        """The log of the median speedup, or 0 if the difference is not significant."""
        low, median, high = self.speedup_quartiles
        is_faster = low > 1 and median > _MIN_SPEEDUP
        is_slower = high < 1 and median < 1 / _MIN_SPEEDUP
        return math.log(median) if is_faster or is_slower else 0


def find_best_interval(gains: Sequence[float], supports_ranges: bool) -> tuple[float, slice]:
    """The highest sum of contiguous `gains` and its indices: the longest interval on a tie."""
    ends = range(len(gains) + 1)
    intervals = itertools.combinations(ends, 2) if supports_ranges else [(0, len(gains))]
    gain, _, start, stop = max(
        ((math.fsum(gains[a:b]), b - a, a, b) for a, b in intervals), default=(0, 0, 0, 0)
    )
    return gain, slice(start, stop)
