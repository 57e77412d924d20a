"""The private steps of vLLM's MoE runner that dispatch tokens to other ranks and combine them."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor
from vllm.model_executor.layers.fused_moe.prepare_finalize.naive_dp_ep import (
    MoEPrepareAndFinalizeNaiveDPEPModular,
)
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

_STEPS = "_maybe_dispatch", "_apply_quant_method", "_maybe_combine"
_NO_DISPATCH = MoEPrepareAndFinalizeNoDPEPModular()


class DispatchHook(Protocol):
    def is_active(self) -> bool:
        """Whether `run` replaces vLLM's dispatch, experts and combine in this step."""

    def run(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, run_shared: Callable[[], None]
    ) -> Tensor: ...


def get_unsupported_reason(runner: Any) -> str | None:
    """Why the runner's steps are not the ones that a hook replaces, or None."""
    for cls in type(runner).__mro__[: type(runner).__mro__.index(MoERunner)]:
        overridden = sorted(vars(cls).keys() & {*_STEPS, "_forward_impl"})
        if overridden and not cls.__module__.startswith("vllm_weft."):
            return f"{cls.__name__} overrides {overridden[0]}"
    method = runner.routed_experts.quant_method
    if method.is_monolithic:
        return "the experts' kernel includes the routing"
    if method.moe_kernel is None:
        # Another method without a modular kernel may write its input, which is still being sent.
        is_own = type(method).__module__.startswith("vllm_weft.")
        return None if is_own else f"quant_method={type(method).__name__} has no modular kernel"
    if type(dispatcher := method.moe_kernel.prepare_finalize) is not (
        MoEPrepareAndFinalizeNaiveDPEPModular
    ):
        return f"vLLM dispatches with {type(dispatcher).__name__}"
    return None


def set_dispatch_hook(runner: Any, hook: DispatchHook | None) -> None:
    """Patch one runner, whose class stays the same. None removes the patch."""
    steps: tuple[Callable[..., Any], ...] = _dispatch, _apply_experts, _combine
    for name, step in zip(_STEPS, steps, strict=True):
        vars(runner).pop(name, None)
        if hook is not None:
            vars(runner)[name] = functools.partial(step, runner, hook)


def _dispatch(runner: Any, hook: DispatchHook, x: Tensor, logits: Tensor) -> Any:
    if hook.is_active():
        return x, logits, None
    return type(runner)._maybe_dispatch(runner, x, logits)


def _apply_experts(runner: Any, hook: DispatchHook, **arguments: Any) -> Any:
    if not hook.is_active():
        return type(runner)._apply_quant_method(runner, **arguments)
    x, shared = arguments["hidden_states"], runner.shared_experts
    routing = runner.router.select_experts(
        x,
        arguments["router_logits"],
        runner.routed_experts.quant_method.topk_indices_dtype,
        input_ids=arguments["input_ids"],
    )
    run_shared = functools.partial(
        runner._maybe_apply_shared_experts,
        arguments["shared_experts_input"],
        SharedExpertsOrder.NO_OVERLAP,
    )
    output = hook.run(x, routing[0], routing[1], run_shared)
    if arguments["shared_experts_overlapping"]:
        shared.wait()
    return None if shared is None else shared.output, output


def _combine(runner: Any, hook: DispatchHook, shared_output: Any, output: Tensor) -> Any:
    if not hook.is_active():
        return type(runner)._maybe_combine(runner, shared_output, output)
    return output if shared_output is None else (shared_output, output)


def run_local_experts(runner: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Any:
    """This rank's experts on tokens of any rank, with no communication."""
    layer = runner.routed_experts
    if (kernel := layer.quant_method.moe_kernel) is None:
        return layer.forward_modular(x, topk_weights, topk_ids)
    dispatcher, kernel.impl.prepare_finalize = kernel.impl.prepare_finalize, _NO_DISPATCH
    try:
        return layer.forward_modular(x, topk_weights, topk_ids)
    finally:
        kernel.impl.prepare_finalize = dispatcher


def run_moe_op(runner: Any, x: Tensor, logits: Tensor, shared_input: Any, input_ids: Any) -> Any:
    """The body of `vllm.moe_forward` and `vllm.moe_forward_shared`."""
    return runner._forward_impl(x, logits, shared_input, input_ids)
