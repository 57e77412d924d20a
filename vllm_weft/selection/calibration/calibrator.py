"""Takes a worker from its candidate plan to the plan that all ranks adopt."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from vllm_weft import settings
from vllm_weft.log import logger
from vllm_weft.report.records import Tokens
from vllm_weft.selection.calibration import decision, plan_file
from vllm_weft.selection.calibration.runner import Runner, gather_objects
from vllm_weft.selection.calibration.store import Crash, Store, get_directory
from vllm_weft.selection.calibration.task import Result, Task, merge_results
from vllm_weft.selection.feature import Feature, Kind, LoadedModel, Probe
from vllm_weft.selection.features import FEATURES
from vllm_weft.selection.plan import KernelPlan, ShapePlan
from vllm_weft.selection.ranges import Selection, restrict_range


def calibrate(model: LoadedModel, candidates: KernelPlan) -> KernelPlan:
    """Every rank of the engine must call this."""
    return _Calibrator(model, candidates).run()


def _get_rank_group(config: Any) -> Any:
    from vllm import distributed

    if not torch.distributed.is_initialized():
        return None
    # Elastic expert parallelism starts replicas while the others serve.
    is_elastic = config.parallel_config.enable_elastic_ep
    return distributed.get_tp_group() if is_elastic else distributed.get_world_group()


def _get_kernel_files(feature: Feature) -> set[str]:
    return {op.file for op in feature.ops}


class _Calibrator:
    def __init__(self, model: LoadedModel, candidates: KernelPlan) -> None:
        self.model, self.selections = model, dict(candidates.selections)
        self.group = _get_rank_group(model.config)
        rank = self.group.rank_in_group if self.group else 0
        self.store, self.is_logging = Store(get_directory(model.config), rank), not rank
        self.pinned = plan_file.load_pinned_plan()
        self.mode = "pinned" if self.pinned is not None else settings.PLAN.get()
        self.probes: dict[str, list[Probe]] = {}
        # The decisions that needed no task, and then all.
        self.shapes: dict[str, dict[str, ShapePlan]] = {}

    def run(self) -> KernelPlan:
        start_time = time.monotonic()
        crashes = self._exchange_state()
        for feature in FEATURES.values():
            self._create_probes(feature, crashes)
        tasks = dict(pair for name in self.probes for pair in self._list_tasks(FEATURES[name]))
        crashed = {crash.feature for crash in crashes}
        ordered = sorted(tasks, key=lambda task: task.is_alternative)
        tasks = {t: tasks[t] for t in ordered if not (t.is_alternative and t.feature in crashed)}
        timeout = settings.CALIBRATION_TIMEOUT.get()
        runner = Runner(self.model, self.store, timeout, self.mode == settings.REMEASURE)
        results = self._merge_ranks(runner.run_tasks(tasks))
        for name in self.probes:
            self._decide(FEATURES[name], {t: r for t, r in results.items() if t.feature == name})
        plan = KernelPlan(self.selections, self.shapes)
        for name, probes in self.probes.items():
            for probe in probes:
                probe.apply_variant(plan.get_shape_plan(name, probe.shape).variant)
        if any(task.is_timed for task in results):
            self._save_plan(plan, runner.num_tasks_run, time.monotonic() - start_time)
        return plan

    def _exchange_state(self) -> set[Crash]:
        """The crashes on any rank's host. Raises if the ranks would run different tasks."""
        states = gather_objects((self.mode, self.pinned, self.store.find_crashes()), self.group)
        for rank, state in enumerate(states):
            if state[:2] != states[0][:2]:
                raise settings.PLAN.error(f"ranks 0 and {rank} have different values or files")
        return {crash for *_, crashes in states for crash in crashes if crash.feature in FEATURES}

    def _create_probes(self, feature: Feature, crashes: set[Crash]) -> None:
        name = feature.name
        if isinstance(self.selections[name], str):
            return
        if reason := feature.get_model_reason(self.model):
            self.selections[name] = reason
            return
        for culprit in sorted(crash.feature for crash in crashes if not crash.is_alternative):
            if culprit == name or _get_kernel_files(FEATURES[culprit]) & _get_kernel_files(feature):
                reason = f"a start ended while calibrating {culprit}"
                self._disable(name, reason, f" To try it again, delete {self.store.directory}.")
                return
        if (probes := feature.create_probes(self.model, KernelPlan(self.selections))) is not None:
            self.probes[name] = list(probes)
            # A CPU's kernels replace Inductor's code or none, so they are only checked.
            is_comparable = self.model.device_type != "cpu" or feature.is_collective
            if is_comparable and not feature.is_forced():
                self.shapes[name] = {}

    def _list_tasks(self, feature: Feature) -> Iterator[tuple[Task, Probe]]:
        has_shapes = feature.name in self.shapes
        is_timed = has_shapes and self.mode in (settings.AUTO, settings.REMEASURE)
        for probe in self.probes[feature.name]:
            given = self._get_untimed_plan(feature, probe) if has_shapes else None
            if given and (isinstance(given.selection, str) or feature.is_collective):
                self.shapes[feature.name][probe.shape] = given
                continue
            variants = [given.variant] if given else probe.variants[: None if is_timed else 1]
            fields = probe.tokens, tuple(probe.token_counts), is_timed
            for index, variant in enumerate(variants):
                yield Task(feature.name, probe.shape, variant, index > 0, *fields), probe

    def _get_untimed_plan(self, feature: Feature, probe: Probe) -> ShapePlan | None:
        """The plan that the config or the setting gives a shape, before any check."""
        if not probe.token_counts:
            max_tokens = self.model.config.scheduler_config.max_num_batched_tokens
            limit = f"max_num_batched_tokens={max_tokens}"
            return ShapePlan(f"it runs for {probe.tokens} tokens, which {limit} leaves out")
        if self.mode == settings.UNTIMED and feature.is_collective:
            return ShapePlan(f"it needs the timing that {settings.PLAN.name} turns off")
        if self.pinned is None:
            return None
        if (pinned := self.pinned.get(feature.name, {}).get(probe.shape)) is None:
            return ShapePlan(f"the pinned plan has no entry for {probe.shape}")
        if isinstance(pinned.selection, str):
            return pinned
        if pinned.variant not in probe.variants:
            variants = ", ".join(probe.variants)
            raise settings.PLAN.error(f"variant {pinned.variant!r} is not one of {variants}")
        selection = restrict_range(pinned.selection, probe.tokens, "this engine's config")
        return replace(pinned, selection=selection)

    def _merge_ranks(self, results: Mapping[Task, Result]) -> dict[Task, Result]:
        """Pipeline stages have different layers, and so different tasks."""
        by_task = defaultdict(list)
        for rank_results in gather_objects(results, self.group):
            for task, result in rank_results.items():
                by_task[task].append(result)
        return {task: merge_results(by_rank) for task, by_rank in by_task.items()}

    def _decide(self, feature: Feature, results: Mapping[Task, Result]) -> None:
        name, shapes = feature.name, self.shapes.get(feature.name)
        defaults = (result for task, result in results.items() if not task.is_alternative)
        timeout_reason = next(filter(None, map(decision.get_timeout_reason, defaults)), None)
        if reason := decision.get_fault(results) or (timeout_reason if shapes is None else None):
            self._disable(name, reason)
            if shapes is not None:
                shapes.update({task.shape: ShapePlan(reason) for task in results})
            return
        if shapes is None:
            return
        if timeout_reason and self.is_logging:
            logger.warning("vllm-weft leaves %s off, or part of it: %s.", name, timeout_reason)
        probes = {probe.shape: probe for probe in self.probes[name]}
        for shape in dict.fromkeys(task.shape for task in results):
            variants = {task: result for task, result in results.items() if task.shape == shape}
            shapes[shape] = plan = decision.decide_shape(feature, variants)
            if self.pinned is not None and shape in probes and isinstance(plan.selection, Tokens):
                shapes[shape] = self._get_untimed_plan(feature, probes[shape]) or plan
            if isinstance(plan.selection, str) and plan.speedups and self.is_logging:
                logger.info("vllm-weft leaves %s to vLLM: %s.", name, plan.selection)
        if feature.kind != Kind.LAYER:  # Layers report their own reasons.
            self.selections[name] = self._combine_shapes(feature, list(shapes.values()))

    def _combine_shapes(self, feature: Feature, plans: list[ShapePlan]) -> Selection:
        candidate = KernelPlan(self.selections).get_range(feature.name)
        if enabled := [plan for plan in plans if isinstance(plan.selection, Tokens)]:
            return feature.combine_shapes(self.model.config, candidate, enabled)
        reasons = dict.fromkeys(str(plan.selection) for plan in plans)
        return "; ".join(reasons) or feature.no_layer_reason

    def _disable(self, name: str, reason: str, advice: str = "") -> None:
        self.selections[name] = reason
        if self.is_logging:
            logger.warning("vllm-weft leaves %s to vLLM: %s.%s", name, reason, advice)

    def _save_plan(self, plan: KernelPlan, num_tasks_run: int, seconds: float) -> None:
        path = self.store.directory / "plan.json"
        plan_file.save_plan(path, plan.shapes)
        if self.is_logging:
            source = f"took {seconds:.0f} s" if num_tasks_run else "came from the cache"
            logger.info("vllm-weft's calibration %s. The plan is in %s.", source, path)
