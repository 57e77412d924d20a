"""Private names and patches that the CPU platform needs of vLLM's frontend, worker and sampler."""

import functools
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_NUM_LOCAL_REPLICAS = "_weft_num_local_replicas"


def patch_process_inputs(check_request: Callable[[Any, Any], None]) -> None:
    """Call `check_request(input_processor, request)` on each finished `EngineCoreRequest`.

    The public hook, `Platform.validate_request`, gets no config and runs before EOS ids are added.
    """
    from vllm.v1.engine.input_processor import InputProcessor

    process_inputs = InputProcessor.process_inputs

    @functools.wraps(process_inputs)
    def wrapper(processor: InputProcessor, *args: Any, **kwargs: Any) -> Any:
        request = process_inputs(processor, *args, **kwargs)
        check_request(processor, request)
        return request

    InputProcessor.process_inputs = wrapper


def patch_prompt_logprobs() -> None:
    """Score only the prompts of the requests that ask for it. vLLM scores a whole batch.

    Also clamp the token ids: the id after a prompt's last token may be a multimodal placeholder of
    an earlier request, beyond the vocabulary. The sampler has its own reference to that function.
    """
    from vllm.v1.worker.cpu import logprob

    compute_topk_scores = logprob.compute_topk_scores
    compute_prompt_logprobs = logprob.CPUPromptLogprobsWorker.compute_prompt_logprobs

    @functools.wraps(compute_topk_scores)
    def score_clamped_ids(
        logits: Tensor, num_logprobs: int, token_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        token_ids = token_ids.clamp(max=logits.shape[-1] - 1)
        return compute_topk_scores(logits, num_logprobs, token_ids, *args, **kwargs)

    @functools.wraps(compute_prompt_logprobs)
    def score_each_request(
        worker: Any, logits_fn: Any, hidden_states: Tensor, batch: Any, *args: Any
    ) -> dict[str, Any]:
        results: dict[str, Any] = {}
        is_requested = worker.uses_prompt_logprobs[batch.idx_mapping_np] & batch.is_prefilling_np
        for index in is_requested.nonzero()[0]:
            rows = hidden_states[batch.query_start_loc_np[index] :]
            request = _select_request(batch, index)
            results |= compute_prompt_logprobs(worker, logits_fn, rows, request, *args)
        return results

    logprob.compute_topk_scores = score_clamped_ids
    logprob.CPUPromptLogprobsWorker.compute_prompt_logprobs = score_each_request


def _select_request(batch: Any, index: int) -> SimpleNamespace:
    """The fields of an `InputBatch` that `compute_prompt_logprobs` reads, for one request."""
    per_request = (
        *("req_ids", "idx_mapping", "idx_mapping_np", "num_scheduled_tokens"),
        *("num_computed_prefill_tokens_np", "prefill_len_np"),
    )
    num_tokens = int(batch.num_scheduled_tokens[index])
    query_start_loc = batch.query_start_loc.new_tensor([0, num_tokens])
    return SimpleNamespace(
        **{name: getattr(batch, name)[index : index + 1] for name in per_request},
        num_tokens=num_tokens,
        query_start_loc=query_start_loc,
        query_start_loc_np=query_start_loc.numpy(),
    )


def set_stop_token_ids(sampling_params: Any, token_ids: set[int]) -> None:
    sampling_params._all_stop_token_ids = token_ids


def set_bad_words_token_ids(sampling_params: Any, token_ids: list[list[int]]) -> None:
    sampling_params._bad_words_token_ids = token_ids


def should_warm_up_model(cpu_worker: Any) -> bool:
    return bool(cpu_worker._should_warm_up_model())


def record_num_local_replicas(parallel_config: Any) -> None:
    """Keep `data_parallel_size_local`, which vLLM sets to 1 in each replica of a dense model."""
    vars(parallel_config).setdefault(_NUM_LOCAL_REPLICAS, parallel_config.data_parallel_size_local)


def get_num_local_replicas(parallel_config: Any) -> int:
    return int(
        getattr(parallel_config, _NUM_LOCAL_REPLICAS, parallel_config.data_parallel_size_local)
    )


def get_group_timeout(device_group: Any) -> timedelta:
    """The timeout with which vLLM created a gloo process group."""
    timeout: timedelta = device_group._get_backend(torch.device("cpu")).options._timeout
    return timeout
