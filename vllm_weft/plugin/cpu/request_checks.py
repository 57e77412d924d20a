"""Rejects, in the frontend, a request that would raise in the engine and so stop it."""

import math
from typing import Any

import msgspec
import numpy as np
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.worker.cpu import logits_processors


def check_processed_request(processor: InputProcessor, request: EngineCoreRequest) -> None:
    try:
        check_final_request(request, processor.model_config.get_vocab_size())
    except VLLMValidationError:
        # The renderer has recorded these items as cached in the engine.
        if mm_hashes := [feature.mm_hash for feature in request.mm_features or ()]:
            processor.renderer.queue_mm_cache_invalidations(mm_hashes)
        raise


def check_sampling_params(params: SamplingParams) -> None:
    """Check the parameters as the client sent them."""
    _check_length(
        "allowed_token_ids", params.allowed_token_ids, logits_processors.MAX_NUM_ALLOWED_TOKEN_IDS
    )
    _check_length("logit_bias", params.logit_bias, logits_processors.MAX_NUM_LOGIT_BIAS_TOKENS)
    if params.min_tokens:
        # The other half is for the model's EOS tokens, which vLLM adds after this check.
        limit = logits_processors.MAX_NUM_STOP_TOKEN_IDS // 2
        _check_length("stop_token_ids", params.all_stop_token_ids, limit)
    if params.seed is not None and not -(2**63) <= params.seed < 2**63:
        raise VLLMValidationError("seed must fit in 64 signed bits.", parameter="seed")
    if any(map(math.isnan, (params.logit_bias or {}).values())):
        raise VLLMValidationError("logit_bias must not contain NaN.", parameter="logit_bias")


def check_final_request(request: EngineCoreRequest, vocab_size: int) -> None:
    """Check the request as the engine receives it, with the model's EOS tokens added."""
    _check_serialization(request.params)
    _check_prompt(request, vocab_size)
    if (params := request.sampling_params) and params.min_tokens:
        limit = logits_processors.MAX_NUM_STOP_TOKEN_IDS
        _check_length("stop_token_ids with the EOS tokens", params.all_stop_token_ids, limit)


def _check_length(name: str, values: Any, limit: int) -> None:
    if values and len(values) > limit:
        raise VLLMValidationError(
            f"{name} has {len(values)} entries; the limit is {limit}.", parameter=name.split()[0]
        )


def _check_serialization(params: msgspec.Struct) -> None:
    """Decoding checks types and validates again. If it fails there, the engine stops reading."""
    encoder = MsgpackEncoder()
    for name, value in msgspec.structs.asdict(params).items():
        try:
            encoder.encode(value)
        except (OverflowError, TypeError) as error:
            raise VLLMValidationError(f"{name} is invalid: {error}", parameter=name) from None
    try:
        MsgpackDecoder(type(params)).decode(encoder.encode(params))
    except msgspec.ValidationError as error:
        raise VLLMValidationError(f"A request parameter is invalid: {error}") from None
    except VLLMValidationError as error:
        raise VLLMValidationError(f"With the model's EOS tokens added: {error}") from None


def _check_prompt(request: EngineCoreRequest, vocab_size: int) -> None:
    """vLLM lets a multimodal model's prompt hold any of the tokenizer's ids, in any position."""
    if max(request.prompt_token_ids or (), default=0) < vocab_size:
        return
    token_ids = np.array(request.prompt_token_ids)
    if request.sampling_params and request.sampling_params.prompt_logprobs is not None:
        raise VLLMValidationError(
            f"prompt_logprobs cannot score token id {token_ids.max()}: vocab_size is {vocab_size}.",
            parameter="prompt_logprobs",
        )
    for feature in request.mm_features or ():
        for first, last in feature.mm_position.extract_embeds_range():
            token_ids[first : last + 1] = 0
    if token_ids.max() >= vocab_size:
        raise VLLMValidationError(
            f"Token id {token_ids.max()} is out of vocabulary: vocab_size is {vocab_size}.",
            parameter="prompt",
        )
