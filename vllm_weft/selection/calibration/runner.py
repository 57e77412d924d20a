"""Runs tasks on this rank's device, within a time limit."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from vllm_weft.compat import vllm_worker
from vllm_weft.log import logger
from vllm_weft.ops.verification import Case, find_failure, summarize_error
from vllm_weft.selection.calibration import timing
from vllm_weft.selection.calibration.measurement import Measurement
from vllm_weft.selection.calibration.store import Store
from vllm_weft.selection.calibration.task import Result, Task
from vllm_weft.selection.feature import LoadedModel, Probe
from vllm_weft.selection.features import FEATURES

_NUM_ROUNDS, _NUM_COLLECTIVE_ROUNDS = 9, 5


def gather_objects(value: Any, group: Any) -> list[Any]:
    """Each rank's `value`. `group` is one of vLLM's, or None for this rank alone."""
    if group is None or group.world_size == 1:
        return [value]
    values: list[Any] = [None] * group.world_size
    torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values


def measure_case(task: Task, num_tokens: int, case: Case, device_type: str) -> Measurement:
    """Time vLLM's code and the feature in alternating rounds."""
    assert case.run_baseline
    variants = {
        name: [lambda run=run, index=index: run(index) for index in range(case.num_calls)]
        for name, run in (("disabled", case.run_baseline), ("enabled", case.run_kernel))
    }
    num_rounds = _NUM_COLLECTIVE_ROUNDS if FEATURES[task.feature].is_collective else _NUM_ROUNDS
    times = timing.measure_interleaved_us(
        variants, device_type, num_rounds, is_captured=case.is_captured, is_warm=True
    )
    return Measurement(num_tokens, *([us / 1e3 for us in samples] for samples in times.values()))


class Runner:
    def __init__(self, model: LoadedModel, store: Store, timeout: int, remeasures: bool) -> None:
        """With `remeasures`, stored timings do not count."""
        self.model, self.store, self.timeout, self.remeasures = model, store, timeout, remeasures
        self.num_tasks_run = 0
        self._deadline = time.monotonic() + timeout

    def run_tasks(self, probes: Mapping[Task, Probe]) -> dict[Task, Result]:
        results: dict[Task, Result] = {}
        with contextlib.ExitStack() as stack:
            for index, (task, probe) in enumerate(probes.items(), 1):
                if any(r.failure for t, r in results.items() if _rules_out(t, task)):
                    results[task] = Result()
                    continue
                stored = self.store.get_result(task, self.timeout)
                is_missing = stored is None or (self.remeasures and task.is_timed)
                if not _is_true_on_any_rank(task, is_missing) and stored:
                    results[task] = stored
                    continue
                if not self.num_tasks_run:
                    stack.enter_context(self._isolate_engine_state())
                self.num_tasks_run += 1
                results[task] = self._run_task(task, probe, f"{index}/{len(probes)}")
        return results

    @contextlib.contextmanager
    def _isolate_engine_state(self) -> Iterator[None]:
        from vllm.config import set_current_vllm_config
        from vllm.forward_context import create_forward_context, override_forward_context

        config = self.model.config
        with (
            vllm_worker.use_temporary_memory(self.model.device_type),
            set_current_vllm_config(config),
            override_forward_context(create_forward_context(None, config)),
            torch.no_grad(),
        ):
            yield

    def _run_task(self, task: Task, probe: Probe, progress: str) -> Result:
        result, is_transient = Result(), False
        with self.store.mark_running(task):
            try:
                probe.apply_variant(task.variant)
                self._run_cases(task, probe, result, progress)
            except Exception as error:
                # The other ranks would wait for this one's messages.
                if FEATURES[task.feature].is_collective:
                    raise
                logger.debug("Calibration of %s failed.", task, exc_info=True)
                result.failure = f"it could not be compared ({summarize_error(error)})"
                is_transient = isinstance(error, torch.OutOfMemoryError)
            self._check_device(task)
        if not is_transient:
            self.store.save_result(task, result)
        return result

    def _run_cases(self, task: Task, probe: Probe, result: Result, progress: str) -> None:
        for num_tokens in task.token_counts:
            if _is_true_on_any_rank(task, time.monotonic() > self._deadline):
                result.timeout = self.timeout
                return
            if (
                task.is_timed
                and not result.measurements
                and not self.model.config.parallel_config.rank
            ):
                subject = f"{task.feature} for {task.shape}"
                logger.info("vllm-weft is calibrating (%s): %s.", progress, subject)
            case = probe.create_case(num_tokens, task.variant)
            result.failure = find_failure(case, self._warm_up_baseline(task, num_tokens, case))
            if _is_true_on_any_rank(task, result.failure is not None):
                result.failure = result.failure or "it failed on another rank"
                return
            result.measurements.append(
                measure_case(task, num_tokens, case, self.model.device_type)
                if task.is_timed
                else Measurement(num_tokens, [], [])
            )
            del case  # Before the next one allocates its inputs.

    def _warm_up_baseline(self, task: Task, num_tokens: int, case: Case) -> Any:
        """vLLM would compile and tune its kernels at start-up anyway, so the limit omits that."""
        if case.run_baseline is None or case.run_baseline is case.run_reference:
            return None
        start = time.monotonic()
        is_tuned = task.is_timed and self.model.config.kernel_config.enable_flashinfer_autotune
        with vllm_worker.autotune_flashinfer(num_tokens) if is_tuned else contextlib.nullcontext():
            outputs = case.run_baseline(0)
        self._deadline += time.monotonic() - start
        return outputs

    def _check_device(self, task: Task) -> None:
        try:
            timing.synchronize(self.model.device_type)
        except RuntimeError as error:
            raise RuntimeError(
                f"Calibrating {task.feature} for {task.shape} left the device unusable. "
                "Start again: vllm-weft will use vLLM's kernels in its place."
            ) from error


def _rules_out(earlier: Task, task: Task) -> bool:
    """Whether a failure of `earlier` makes `task` pointless."""
    return earlier.feature == task.feature and not earlier.is_alternative


def _is_true_on_any_rank(task: Task, condition: bool) -> bool:
    """The ranks of a collective task take each decision together."""
    feature = FEATURES[task.feature]
    if not feature.is_collective:
        return condition
    return any(gather_objects(condition, feature.get_rank_group()))
