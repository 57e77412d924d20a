"""What probes share: token counts, seeded inputs, and vLLM's own kernels."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from vllm_weft.ops.verification import Case
from vllm_weft.report.records import Tokens
from vllm_weft.selection.compiler import get_max_captured_tokens
from vllm_weft.selection.feature import LoadedModel
from vllm_weft.selection.plan import KernelPlan

T = TypeVar("T")
PROVIDER = "weft"
# A result at this many tokens holds for any larger count. A CPU's kernels are only checked.
_MAX_TOKENS, _MAX_CPU_TOKENS = 8192, 67
# Enough calls for a timer to resolve, and for the weights of small steps to leave the cache.
_NUM_SMALL_CALLS, _NUM_LARGE_CALLS, _MAX_SMALL_TOKENS = 32, 4, 64


def group_by_shape(layers: Iterable[T], describe: Callable[[T], str]) -> dict[str, list[T]]:
    groups = defaultdict(list)
    for layer in layers:
        groups[describe(layer)].append(layer)
    return groups


def group_kernel_layers(
    model: LoadedModel, plan: KernelPlan, name: str
) -> dict[tuple[str, Tokens], list[Any]]:
    """The layers that support the feature `name`, by their owner's `shape` and their range."""
    groups = defaultdict(list)
    owner: Any
    for layer, owner in model.list_kernel_layers():
        if isinstance(tokens := owner.select_kernels(model.config, plan).get(name), Tokens):
            groups[owner.shape, tokens].append(layer)
    return groups


def list_token_counts(model: LoadedModel, tokens: Tokens, factor: int) -> list[int]:
    """Both ends of the part of `tokens` that a step can have, and a geometric series between."""
    end = min(filter(None, (tokens.end, model.config.scheduler_config.max_num_batched_tokens)))
    if tokens.start > end:
        return []
    end = min(end, _MAX_CPU_TOKENS if model.device_type == "cpu" else _MAX_TOKENS)
    counts = [tokens.start]
    while counts[-1] < end:
        counts.append(min(counts[-1] * factor, end))
    return counts


class CaseBuilder:
    """Makes a case's random tensors, from a generator of its own."""

    def __init__(self, model: LoadedModel, num_tokens: int) -> None:
        self.num_tokens, self.dtype = num_tokens, model.config.model_config.dtype
        self.device = model.device_type
        self.is_captured = self.device == "cuda" and (
            num_tokens <= get_max_captured_tokens(model.config)
        )
        self.num_calls = _NUM_SMALL_CALLS if num_tokens <= _MAX_SMALL_TOKENS else _NUM_LARGE_CALLS
        self._generator = torch.Generator(self.device).manual_seed(0)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=self.dtype, device=self.device)

    def randn_per_token(self, *shape: int) -> Tensor:
        return self.randn(self.num_tokens, *shape)

    def create_gamma(self, size: int) -> Tensor:
        return self.randn(size) * 0.2 + 1

    def create_permutations(self, size: int) -> Tensor:
        """A permutation of `range(size)` for each token."""
        keys = torch.rand(self.num_tokens, size, generator=self._generator, device=self.device)
        return keys.argsort(-1)

    def create_indices(self, count: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.arange(count, dtype=dtype, device=self.device)

    def create_kv_cache(self, num_blocks: int, layer: Any, block_size: int) -> Tensor:
        """`[num_blocks, num_kv_heads, block_size, 2 * head_size]`, in vLLM's default layout."""
        shape = num_blocks, block_size, layer.num_kv_heads, 2 * layer.head_size
        return self.randn(*shape).transpose(1, 2)

    def build(
        self,
        run_kernel: Callable[[int], Any],
        run_reference: Callable[[], Any],
        run_baseline: Callable[[int], Any],
    ) -> Case:
        return Case(run_kernel, run_reference, run_baseline, self.num_calls, self.is_captured)


def run_vllm_op(name: str, *args: Any) -> Any:
    """Run an IR op on vLLM's best provider for eager calls. It may write its inputs."""
    from vllm import ir

    op = getattr(ir.ops, name)
    # For a compiled model vLLM names only "native", which Inductor would turn into one kernel.
    names = ["vllm_c"] * args[0].is_cuda + [n for n in op.get_priority() if n != PROVIDER]
    implementations = (op.impls[provider] for provider in (*names, "native"))
    return next(
        implementation for implementation in implementations if implementation.supports_args(*args)
    ).impl_fn(*args)
