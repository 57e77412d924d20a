"""The engine core's side of the metrics and of `explain`: functions that the frontend calls."""

from typing import Any

from vllm_weft.compat import vllm_engine


def register_utilities() -> None:
    vllm_engine.add_core_utility(get_status)
    vllm_engine.add_core_utility(drain_step_counts)


def get_status(engine_core: Any) -> dict[str, Any]:
    """The fields of the first worker's `WorkerStatus`. Also starts counting steps."""
    vllm_engine.get_step_counts(engine_core)
    status: dict[str, Any] = engine_core.collective_rpc(_get_worker_status)[0]
    return status


def drain_step_counts(engine_core: Any) -> list[tuple[int, int]]:
    """`(num_tokens, num_steps)` for the steps that ran the model since the previous call."""
    counts = vllm_engine.get_step_counts(engine_core)
    pairs = [(num_tokens, num_steps) for num_tokens, num_steps in counts.items() if num_tokens]
    counts.clear()
    return pairs


def _get_worker_status(worker: Any) -> dict[str, Any]:
    from vllm_weft.report import writer

    return vars(writer.status)
