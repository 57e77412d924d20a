"""The plugin's Prometheus metrics. The API server polls the engine cores for them."""

import asyncio
import functools
import weakref
from collections.abc import Sequence
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge

from vllm_weft.compat.vllm_engine import call_core_utility, patch_async_llm_init
from vllm_weft.log import log_errors, logger
from vllm_weft.plugin.engine_status import drain_step_counts, get_status
from vllm_weft.report.summary import BACKBONE, Feature, summarize_records

POLL_INTERVAL_S = 2
# The event loop holds only weak references to its tasks.
_tasks: set[asyncio.Task[None]] = set()
# The values of vLLM's own labels, `model_name` and `engine`.
EngineLabels = tuple[str, str]


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def create(metric_type: Any, name: str, text: str, *labels: str) -> Any:
            options = {"multiprocess_mode": "mostrecent"} if metric_type is Gauge else {}
            labels = ("model_name", "engine", *labels)
            return metric_type(f"vllm_weft:{name}", text, labels, registry=registry, **options)

        self._info = create(Gauge, "info", "Always 1.", "version", "platform", "kernels")
        self._active = create(
            Gauge,
            "feature_active",
            "1 for each token range in which a pass or layer kernel runs.",
            *("feature", "first_token_count", "last_token_count"),
        )
        self._inactive = create(
            Gauge, "feature_inactive", "1 for each feature that never runs.", "feature", "reason"
        )
        self._fallbacks = create(
            Gauge, "fallbacks", "Layers or graph nodes that fall back to vLLM.", "feature", "reason"
        )
        self._speedups = create(
            Gauge,
            "calibrated_speedup",
            "vLLM's time divided by the feature's, as calibration measured them.",
            *("feature", "shape", "token_count"),
        )
        self._steps = create(Counter, "steps", "Engine steps that ran the model.")
        self._feature_steps = create(
            Counter, "feature_steps", "Steps with a token count in the feature's range.", "feature"
        )
        self._features: dict[EngineLabels, list[Feature]] = {}

    def record_status(self, engine: EngineLabels, status: dict[str, Any]) -> None:
        self._info.labels(*engine, status["version"], status["platform"], status["kernels"]).set(1)
        for name, shapes in status["speedups"].items():
            for shape, speedups in shapes.items():
                for token_count, speedup in speedups.items():
                    self._speedups.labels(*engine, name, shape, token_count).set(speedup)
        features = summarize_records(status["records"])
        for feature in features:
            for tokens in feature.ranges:
                self._active.labels(*engine, feature.label, *tokens).set(1)
            for reason, count in feature.fallbacks.items():
                self._fallbacks.labels(*engine, feature.label, reason).set(count)
            if feature.reason and not feature.is_unknown:
                self._inactive.labels(*engine, feature.label, feature.reason).set(1)
        # A drafter's or an encoder's token count is not the step's.
        self._features[engine] = [f for f in features if f.ranges and f.model == BACKBONE]
        self.record_steps(engine, [])

    def record_steps(self, engine: EngineLabels, counts: Sequence[tuple[int, int]]) -> None:
        self._steps.labels(*engine).inc(sum(num_steps for _, num_steps in counts))
        for feature in self._features.get(engine, ()):
            self._feature_steps.labels(*engine, feature.label).inc(feature.count_steps(counts))


@functools.cache
def _get_metrics() -> Metrics:
    return Metrics(REGISTRY)


def enable_metrics() -> None:
    """Make each `AsyncLLM` of this process export the metrics."""
    patch_async_llm_init(_start_polling)


def _start_polling(engine: Any) -> None:
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        logger.debug("vllm-weft exports no metrics: AsyncLLM was created outside an event loop.")
        return
    with log_errors("start its metrics"):
        model_name = str(engine.model_config.served_model_name)
        task = loop.create_task(_poll_engines(weakref.ref(engine), model_name))
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)


async def _poll_engines(get_engine: "weakref.ref[Any]", model_name: str) -> None:
    """Runs until the engine stops or is collected."""
    has_status = False
    while (engine := get_engine()) is not None and not engine.errored:
        function = drain_step_counts if has_status else get_status
        try:
            metrics = _get_metrics()
            record = metrics.record_steps if has_status else metrics.record_status
            for rank, result in (await call_core_utility(engine.engine_core, function)).items():
                record((model_name, str(rank)), result)
        except Exception as error:  # vLLM raises Exception itself, also during a shutdown.
            logger.warning("vllm-weft has stopped updating its metrics: %r", error)
            return
        has_status = True
        del engine
        await asyncio.sleep(POLL_INTERVAL_S)
