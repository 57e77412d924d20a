"""Private names and patches that the CPU platform needs of vLLM's frontend, worker and sampler."""

import functools
from collections.abc import Callable
from datetime import timedelta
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
    """Clamp the token ids that score prompts. The sampler has its own reference to the function.

    vLLM scores every token of a batch, and then drops the rows that no request asked for. Those
    rows may hold multimodal placeholders, whose ids can exceed the vocabulary.
    """
    from vllm.v1.worker.cpu import logprob

    compute_topk_scores = logprob.compute_topk_scores

    @functools.wraps(compute_topk_scores)
    def wrapper(
        logits: Tensor, num_logprobs: int, token_ids: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        token_ids = token_ids.clamp(max=logits.shape[-1] - 1)
        return compute_topk_scores(logits, num_logprobs, token_ids, *args, **kwargs)

    logprob.compute_topk_scores = wrapper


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
