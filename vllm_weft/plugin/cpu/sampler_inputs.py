"""Clamps valid request values to the sampler's int32 and fp32 buffers, and to vocab_size."""

import copy
import ctypes

from vllm.sampling_params import SamplingParams

from vllm_weft.compat.vllm_cpu import set_bad_words_token_ids, set_stop_token_ids

# The distribution stops changing long before this, and penalized fp32 logits are still finite.
_MAX_REPETITION_PENALTY = 1e30


def normalize_sampling_params(
    params: SamplingParams, vocab_size: int, max_model_len: int
) -> SamplingParams:
    """A copy that samples the same tokens. The scheduler may share the original."""
    params = copy.copy(params)
    params.repetition_penalty = min(
        max(params.repetition_penalty, 1 / _MAX_REPETITION_PENALTY), _MAX_REPETITION_PENALTY
    )
    for name, limit in (
        ("max_tokens", max_model_len),
        ("min_tokens", max_model_len),
        ("logprobs", vocab_size),
        ("prompt_logprobs", vocab_size),
    ):
        if (value := getattr(params, name)) is not None:
            setattr(params, name, min(value, limit))
    if params.seed is not None:
        # With n > 1, vLLM adds each choice's index to the validated seed.
        params.seed = ctypes.c_int64(params.seed).value
    # The tokenizer and the generation config may name ids that the model cannot generate.
    token_ids = range(vocab_size)
    set_stop_token_ids(params, {i for i in params.all_stop_token_ids if i in token_ids})
    bad_words = params.bad_words_token_ids or ()
    set_bad_words_token_ids(params, [word for word in bad_words if word[-1] in token_ids])
    return params
