"""Features whose kernels and timings a test controls, calibrated by the real code."""

import contextlib
import functools
import os
import time
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import VllmConfig

from vllm_weft.ops.verification import Case
from vllm_weft.report.records import Tokens
from vllm_weft.selection.calibration import calibrator, runner
from vllm_weft.selection.calibration.measurement import Measurement
from vllm_weft.selection.feature import Feature, Kind, Probe
from vllm_weft.selection.features import FEATURES
from vllm_weft.selection.plan import KernelPlan

TOKEN_COUNTS = 1, 2, 4, 8


@dataclass
class FakeFeature(Feature):
    name: str = "fake"
    # For each shape and variant, the speedup at each token count.
    speedups: dict = field(default_factory=lambda: {"a": {"default": [2] * 4}})
    # Takes the correct output, the shape and the variant.
    kernel: object = lambda x, shape, variant: x
    kernel_file: str = ""
    is_collective: bool = False
    supports_ranges: bool = True
    min_speedup: float = 1.0
    kind = Kind.PASS

    def __post_init__(self):
        self.ops = [SimpleNamespace(file=self.kernel_file or self.name)]
        self.num_checks = self.num_timings = 0
        self.variants = {}

    def create_probes(self, model, plan):
        for shape, variants in self.speedups.items():

            def create_case(num_tokens, variant, shape=shape):
                self.num_checks += 1
                x = torch.ones(num_tokens, 4)
                return Case(lambda _: self.kernel(x, shape, variant), lambda: x, lambda _: x)

            def apply_variant(variant, shape=shape):
                self.variants[shape] = variant

            yield Probe(shape, Tokens(1), TOKEN_COUNTS, create_case, list(variants), apply_variant)


@functools.cache
def _create_config():
    """The settings of a test name features that a real config would reject."""
    with mock.patch.dict(os.environ, VLLM_WEFT_PASSES="", VLLM_WEFT_PLAN=""):
        return VllmConfig()


def calibrate(directory, *features, seconds_per_timing=0):
    """Run calibration as on a GPU, with its store in `directory`. The clock is virtual."""
    clock = SimpleNamespace(now=time.monotonic())

    def measure_case(task, num_tokens, case, device_type):
        feature = FEATURES[task.feature]
        feature.num_timings += 1
        clock.now += seconds_per_timing
        speedup = feature.speedups[task.shape][task.variant][TOKEN_COUNTS.index(num_tokens)]
        return Measurement(num_tokens, [1.0] * 3, [1 / speedup] * 3)

    model = SimpleNamespace(config=_create_config(), device_type="meta")
    with (
        mock.patch.dict(FEATURES, {feature.name: feature for feature in features}, clear=True),
        mock.patch.object(calibrator, "get_directory", lambda config: directory),
        mock.patch.object(runner, "measure_case", measure_case),
        mock.patch.object(runner, "time", SimpleNamespace(monotonic=lambda: clock.now)),
        mock.patch.object(runner.timing, "synchronize", lambda device: None),
        mock.patch.object(runner.vllm_worker, "use_temporary_memory", contextlib.nullcontext),
    ):
        return calibrator.calibrate(
            model, KernelPlan({feature.name: Tokens(1) for feature in features})
        )
