"""Chooses between the two sets of expert kernels, by how often tokens share an expert."""

from typing import Any

from torch import Tensor

from vllm_weft.ops.backends.triton.experts_by_expert import run_experts_by_expert, sum_partials
from vllm_weft.ops.backends.triton.experts_by_token import run_experts_by_token
from vllm_weft.ops.backends.triton.rms_norm import rms_norm
from vllm_weft.ops.experts import AddNormArgs, ExpertsArgs, get_max_decode_tokens


def _is_tma_aligned(args: ExpertsArgs) -> bool:
    """The grouped matmuls load weights with TMA, which needs 16-byte-aligned rows."""
    return not any(
        w.data_ptr() % 16 or w.stride(1) * w.element_size() % 16 for w in (args.w13, args.w2)
    )


def experts(out: Tensor, norm: AddNormArgs | None, *experts_args: Any) -> None:
    args = ExpertsArgs._make(experts_args)
    num_tokens, top_k = args.topk_ids.shape
    num_experts = (args.w2 if args.expert_map is None else args.expert_map).shape[0]
    if num_tokens <= get_max_decode_tokens(num_experts, top_k) or not _is_tma_aligned(args):
        run_experts_by_token(out, args, num_experts)
        partials, num_partials = out, 1
    else:
        partials, num_partials = run_experts_by_expert(args, num_experts), top_k
    if norm is not None:
        residual_out, residual, gamma, epsilon = norm
        rms_norm(
            out,
            None,
            residual_out,
            partials,
            residual,
            gamma,
            None,
            epsilon,
            num_partials=num_partials,
        )
    elif partials is not out:
        sum_partials(out, partials)
