"""The ops in `torch.ops._C` that vLLM's CPU runner calls and the official wheel lacks.

`idx_mapping[i]` is the row of the batch's request `i` in the runner's state. Its tokens are those
from `query_start_loc[i]` to `query_start_loc[i + 1]`.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from vllm_weft.compat.vllm_ops import define_cpu_op
from vllm_weft.ops.sampling import gumbel_argmax, keep_likeliest


def _iterate_requests(
    idx_mapping: Tensor, query_start_loc: Tensor
) -> Iterator[tuple[int, int, int]]:
    """Each request's state index, and the start and end of its tokens."""
    bounds = query_start_loc.tolist()
    return zip(idx_mapping.tolist(), bounds, bounds[1:], strict=False)


def gather_block_table_cpu(
    block_table: Tensor, out: Tensor, idx_mapping: Tensor, num_blocks: Tensor, num_reqs_padded: int
) -> None:
    source, target, counts = block_table.numpy(), out.numpy(), num_blocks.numpy()
    for i, req_index in enumerate(idx_mapping.tolist()):
        target[i, : counts[req_index]] = source[req_index, : counts[req_index]]


def compute_slot_mapping_cpu(
    block_table: Tensor,
    slot_mapping: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    pad_slot_id: int,
) -> None:
    target = slot_mapping.numpy()
    target.fill(pad_slot_id)
    if enabled:
        req_indices = idx_mapping.numpy().repeat(np.diff(query_start_loc.numpy()))
        block, offset = np.divmod(positions.numpy()[: len(req_indices)], block_size)
        target[: len(req_indices)] = (
            block_table.numpy()[req_indices, block] * np.int64(block_size) + offset
        )


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    token_ids, lengths = all_token_ids.numpy(), prefill_lens.numpy()
    num_computed = num_computed_tokens.numpy()
    for req_index, start, end in _iterate_requests(idx_mapping, query_start_loc):
        if (offset := num_computed[req_index]) < lengths[req_index]:
            next_index = offset + end - start
            input_ids.numpy()[start:end] = token_ids[req_index, offset:next_index]
            if next_index < lengths[req_index]:
                next_tokens.numpy()[0, req_index] = token_ids[req_index, next_index]


def prepare_pos_seq_lens_cpu(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    positions: Tensor,
    seq_lens: Tensor,
) -> None:
    bounds, lengths = query_start_loc.numpy(), seq_lens.numpy()
    num_computed = num_computed_tokens.numpy()[idx_mapping.numpy()]
    counts = bounds[1:] - bounds[:-1]
    lengths[: len(num_computed)] = num_computed + counts
    lengths[len(num_computed) :] = 0
    offsets = (num_computed - bounds[:-1]).repeat(counts)
    positions.numpy()[: bounds[-1]] = np.arange(bounds[-1]) + offsets


def prepare_mrope_positions_cpu(
    positions: Tensor,
    prefill_positions: Tensor,
    deltas: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    target, lengths = positions.numpy(), prefill_lens.numpy()
    num_computed = num_computed_tokens.numpy()
    by_axis = prefill_positions.numpy().reshape(len(num_computed), len(target), -1)
    for req_index, start, end in _iterate_requests(idx_mapping, query_start_loc):
        text_positions = np.arange(num_computed[req_index], num_computed[req_index] + end - start)
        is_prefilling = num_computed[req_index] < lengths[req_index]
        target[:, start:end] = (
            by_axis[req_index][:, text_positions]
            if is_prefilling
            else text_positions + deltas.numpy()[req_index]
        )


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_lens: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int,
) -> Tensor:
    """Feed each decoding request its last sample; return where each request's logits are."""
    if draft_tokens.numel() or num_new_sampled_tokens != 1:
        raise NotImplementedError("vllm-weft's CPU platform does not support draft tokens.")
    req_indices, last = idx_mapping.numpy(), query_start_loc.numpy()[1:].astype(np.int64) - 1
    is_decoding = seq_lens.numpy() > prefill_lens.numpy()[req_indices]
    input_ids.numpy()[last[is_decoding]] = last_sampled.numpy()[req_indices[is_decoding], 0]
    return torch.from_numpy(last)


def post_update_cpu(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled: Tensor,
    bin_counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    """Append the samples to their requests. The CPU sampler keeps no `bin_counts`."""
    num_computed, last, token_ids, length = (
        t.numpy() for t in (num_computed_tokens, last_sampled, all_token_ids, total_len)
    )
    bounds = (
        [0] * (idx_mapping.shape[0] + 1) if query_start_loc is None else query_start_loc.tolist()
    )
    steps = zip(
        *(t.tolist() for t in (idx_mapping, sampled, num_sampled, num_rejected)), strict=True
    )
    for i, (req_index, samples, count, rejected) in enumerate(steps):
        if req_index < 0:  # finished while its sample was in flight from the last pipeline stage
            continue
        for token in samples[:count]:
            last[req_index, 0] = token
            if length[req_index] < token_ids.shape[1]:
                token_ids[req_index, length[req_index]] = token
            length[req_index] += 1
        num_computed[req_index] += bounds[i + 1] - bounds[i] - rejected


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    """The next token id for each token of the batch."""
    token_ids = torch.zeros(num_tokens, dtype=torch.int64)
    for req_index, start, end in _iterate_requests(idx_mapping, query_start_loc):
        offset = int(num_computed_tokens[req_index]) + 1
        next_ids = all_token_ids[req_index, offset : offset + end - start]
        token_ids[start : start + len(next_ids)] = next_ids
    return token_ids


def apply_logit_bias_cpu(
    logits: Tensor,
    idx_mapping: Tensor,
    positions: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    may_restore: Tensor,
    stop_token_ids: Tensor,
    any_may_restore: bool,
) -> None:
    """Allowed tokens, biases, then min_tokens, unless a grammar forces a stop."""
    for scores, req_index, position in zip(
        logits.numpy(), idx_mapping.tolist(), positions.tolist(), strict=True
    ):
        if count := num_allowed_token_ids.numpy()[req_index]:
            ids = allowed_token_ids.numpy()[req_index, :count]
            allowed_scores = scores[ids]
            scores.fill(-np.inf)
            scores[ids] = allowed_scores
        if count := num_logit_bias.numpy()[req_index]:
            ids = logit_bias_token_ids.numpy()[req_index, :count]
            # An infinite bias would turn a masked logit into NaN.
            scores[ids] += np.where(
                scores[ids] == -np.inf, 0, logit_bias.numpy()[req_index, :count]
            )
        count = num_stop_token_ids.numpy()[req_index]
        if count and position + 1 < min_lens.numpy()[req_index]:
            ids = stop_token_ids.numpy()[req_index, :count]
            stop_scores = scores[ids]
            scores[ids] = -np.inf
            if may_restore.numpy()[req_index] and scores.max() == -np.inf:
                scores[ids] = stop_scores


def gumbel_sample_cpu(
    logits: Tensor,
    idx_mapping: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    temperatures = temperatures.index_select(0, idx_mapping)
    if apply_temperature:
        logits = logits / temperatures.masked_fill(temperatures == 0, 1)[:, None]
    return gumbel_argmax.overload(
        logits, temperatures, seeds.index_select(0, idx_mapping), positions
    )


def cpu_topk_topp_exact(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> None:
    keep_likeliest(logits, top_k, top_p)


# On Arm, vLLM calls one op for each combination.
def cpu_topk_sampling(logits: Tensor, top_k: Tensor) -> None:
    keep_likeliest(logits, top_k, None)


def cpu_topp_sampling(logits: Tensor, top_p: Tensor) -> None:
    keep_likeliest(logits, None, top_p)


def cpu_topk_topp_sampling(logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    keep_likeliest(logits, top_k, top_p)


def register_ops() -> None:
    define_cpu_op(gather_block_table_cpu, mutates_args=["out"])
    define_cpu_op(compute_slot_mapping_cpu, mutates_args=["slot_mapping"])
    define_cpu_op(prepare_prefill_inputs_cpu, mutates_args=["input_ids", "next_tokens"])
    define_cpu_op(prepare_pos_seq_lens_cpu, mutates_args=["positions", "seq_lens"])
    define_cpu_op(prepare_mrope_positions_cpu, mutates_args=["positions"])
    define_cpu_op(combine_sampled_and_draft_tokens_cpu, mutates_args=["input_ids"])
    define_cpu_op(
        post_update_cpu,
        mutates_args=["num_computed_tokens", "last_sampled", "all_token_ids", "total_len"],
    )
    define_cpu_op(get_prompt_logprobs_token_ids_cpu, mutates_args=[])
    define_cpu_op(apply_logit_bias_cpu, mutates_args=["logits"])
    define_cpu_op(gumbel_sample_cpu, mutates_args=[])
    define_cpu_op(cpu_topk_topp_exact, mutates_args=["logits"])
    define_cpu_op(cpu_topk_sampling, mutates_args=["logits"])
    define_cpu_op(cpu_topp_sampling, mutates_args=["logits"])
    define_cpu_op(cpu_topk_topp_sampling, mutates_args=["logits"])
