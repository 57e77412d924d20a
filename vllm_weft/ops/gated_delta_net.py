"""The two stateful steps of a gated delta net, for any mix of prefills and decodes.

Request `r` has the tokens from `query_start_loc[r]` to `query_start_loc[r + 1]`, and the state in
slot `state_indices[r]`, which no other request has. Without `has_initial_state[r]` it starts from
zeros, whatever the slot holds. Rows of `out` that belong to no request are not written.

A backend supplies `causal_conv1d` and `gated_delta_rule`, with the ops' arguments. Every tensor may
have any strides except on its last dimension. The backend must report a slot outside the state.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_weft.ops import checks
from vllm_weft.ops.registry import define
from vllm_weft.ops.samples import Inputs, Sample

_L2_NORM_EPSILON = 1e-6
_SAMPLE_NUM_SLOTS = 6


def _check_dimensions(num_dims: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dim() != num_dims:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; expected {num_dims} dimensions"
            )


def _check_requests(
    state: Tensor, state_indices: Tensor, query_start_loc: Tensor, has_initial_state: Tensor
) -> str | None:
    num_reqs = state_indices.numel()
    for name, tensor, size, dtype in (
        ("state_indices", state_indices, num_reqs, torch.int32),
        ("query_start_loc", query_start_loc, num_reqs + 1, torch.int32),
        ("has_initial_state", has_initial_state, num_reqs, torch.bool),
    ):
        checks.check_same_device(state=state, **{name: tensor})
        checks.check_shape(name, tensor, (size,))
        checks.check_dtype(name, tensor, dtype)
    if not all(x.is_contiguous() for x in (state_indices, query_start_loc, has_initial_state)):
        return "state_indices, query_start_loc or has_initial_state is not contiguous"
    return checks.get_unsupported_tensor_reason(state)


def _iterate_requests(
    num_tokens: int,
    state: Tensor,
    state_indices: Tensor,
    query_start_loc: Tensor,
    has_initial_state: Tensor,
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each request that has tokens: their slice, its slot, and its initial state in fp32."""
    starts = query_start_loc.tolist()
    checks.check_sequences(starts, [], num_tokens, 0)
    for request, index in enumerate(state_indices.tolist()):
        if not 0 <= index < len(state):
            raise IndexError(f"state_indices[{request}]={index} is outside the state's slots")
        if starts[request] < starts[request + 1]:
            initial_state = torch.where(has_initial_state[request], state[index].float(), 0)
            yield slice(*starts[request : request + 2]), state[index], initial_state


def _sample_requests(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """Up to two requests of one token, the second of them new, then one chunk of a prefill."""
    num_tokens, device = inputs.num_tokens, inputs.device
    query_lens = [1] * min(2, num_tokens) + [num_tokens - 2] * (num_tokens > 2)
    return (
        torch.randperm(_SAMPLE_NUM_SLOTS, device=device)[: len(query_lens)].int(),
        torch.tensor([0, *query_lens], device=device).cumsum(0).int(),
        torch.arange(len(query_lens), device=device) != 1,
    )


def _check_conv(
    out: Tensor, x: Tensor, weight: Tensor, state: Tensor, *requests: Tensor
) -> str | None:
    checks.check_same_device(x=x, out=out, weight=weight, state=state)
    _check_dimensions(2, x=x, weight=weight)
    _check_dimensions(3, state=state)
    num_channels, kernel_size = x.shape[1], weight.shape[1]
    checks.check_shape("out", out, x.shape)
    checks.check_shape("weight", weight, (num_channels, kernel_size))
    checks.check_shape("state", state, (len(state), kernel_size - 1, num_channels))
    checks.check_dtype("out", out, x.dtype)
    checks.check_dtype("weight", weight, x.dtype)
    if reason := _check_requests(state, *requests):
        return reason
    return checks.get_unsupported_tensor_reason(out, x, weight)


def _launch_conv(kernels: Any, out: Tensor, *args: Tensor) -> None:
    if out.numel():
        kernels.causal_conv1d(out, *args)


def _conv_sample(num_channels: int, kernel_size: int, dtype: torch.dtype | None = None) -> Sample:
    def build(inputs: Inputs) -> tuple[Any, ...]:
        return (
            inputs.randn_per_token(num_channels),
            inputs.randn_per_token(num_channels + 24)[:, :num_channels],
            inputs.randn(num_channels, kernel_size, scale=0.5),
            inputs.randn(_SAMPLE_NUM_SLOTS, kernel_size, num_channels, dtype=dtype)[:, 1:],
            *_sample_requests(inputs),
        )

    return build


@define(
    check=_check_conv,
    launch=_launch_conv,
    mutates=("out", "state"),
    samples={
        "1024 channels, kernel of 4": _conv_sample(1024, 4),
        "odd sizes, fp32 state": _conv_sample(301, 3, torch.float32),
    },
)
def causal_conv1d(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    state_indices: Tensor,
    query_start_loc: Tensor,
    has_initial_state: Tensor,
) -> None:
    """SiLU of a depthwise convolution over tokens. `weight` is `[num_channels, kernel_size]`.

    A slot of `state` holds the request's last `kernel_size - 1` rows of `x`, oldest first.
    """
    requests = state_indices, query_start_loc, has_initial_state
    for tokens, slot, history in _iterate_requests(len(x), state, *requests):
        window = torch.cat((history, x[tokens].float()))
        out[tokens] = functional.silu((window.unfold(0, weight.shape[1], 1) * weight).sum(-1))
        slot.copy_(window[len(window) - len(slot) :])


def _check_delta_rule(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    *requests: Tensor,
) -> str | None:
    activations = {"query": query, "key": key, "value": value, "out": out, "a": a, "b": b}
    checks.check_same_device(**activations, a_log=a_log, dt_bias=dt_bias, state=state)
    _check_dimensions(3, query=query, value=value)
    _check_dimensions(4, state=state)
    (num_tokens, num_key_heads, key_size), (_, num_heads, value_size) = query.shape, value.shape
    if not num_key_heads or num_heads % num_key_heads:
        raise ValueError(
            f"value has {num_heads} heads; expected a multiple of query's {num_key_heads}"
        )
    checks.check_shape("key", key, query.shape)
    for name in ("value", "out"):
        checks.check_shape(name, activations[name], (num_tokens, num_heads, value_size))
    for name in ("a", "b"):
        checks.check_shape(name, activations[name], (num_tokens, num_heads))
    checks.check_shape("a_log", a_log, (num_heads,))
    checks.check_shape("dt_bias", dt_bias, (num_heads,))
    checks.check_shape("state", state, (len(state), num_heads, key_size, value_size))
    for name, tensor in activations.items():
        checks.check_dtype(name, tensor, query.dtype)
    if reason := _check_requests(state, *requests):
        return reason
    return checks.get_unsupported_tensor_reason(*activations.values(), a_log, dt_bias)


def _launch_delta_rule(kernels: Any, out: Tensor, *args: Tensor) -> None:
    if out.numel():
        kernels.gated_delta_rule(out, *args)


def _delta_rule_sample(
    num_key_heads: int, num_heads: int, key_size: int, value_size: int, dtype: torch.dtype | None
) -> Sample:
    def build(inputs: Inputs) -> tuple[Any, ...]:
        state_shape = _SAMPLE_NUM_SLOTS, num_heads + 1, key_size, value_size
        return (
            inputs.randn_per_token(num_heads, value_size),
            *inputs.randn_per_token(2 * num_key_heads, key_size).chunk(2, 1),
            inputs.randn_per_token(num_heads, value_size),
            *inputs.randn_per_token(2 * num_heads).chunk(2, 1),
            inputs.randn(num_heads, dtype=torch.float32) - 2,
            inputs.randn(num_heads),
            inputs.randn(*state_shape, scale=0.2, dtype=dtype)[:, 1:],
            *_sample_requests(inputs),
        )

    return build


@define(
    check=_check_delta_rule,
    launch=_launch_delta_rule,
    mutates=("out", "state"),
    samples={
        "2/4 heads of 128, fp32 state": _delta_rule_sample(2, 4, 128, 128, torch.float32),
        "odd sizes": _delta_rule_sample(2, 6, 21, 43, None),
    },
)
def gated_delta_rule(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    state_indices: Tensor,
    query_start_loc: Tensor,
    has_initial_state: Tensor,
) -> None:
    """Linear attention on a `[key_size, value_size]` state for each head of `value`.

    Each token decays the state by a gate computed from `a`, moves the value stored under its key
    towards its own by `sigmoid(b)`, and reads the state with its query. Queries and keys are
    L2-normalized. The state stays in fp32 until the request's last token.
    """
    query, key = (
        x * (x.square().sum(-1, keepdim=True) + _L2_NORM_EPSILON).rsqrt()
        for x in (query.float(), key.float())
    )
    group_size = value.shape[1] // key.shape[1]
    query = query.repeat_interleave(group_size, 1) * key.shape[2] ** -0.5
    key = key.repeat_interleave(group_size, 1)
    decay = torch.exp(-a_log.float().exp() * functional.softplus(a.float() + dt_bias.float()))
    beta = b.float().sigmoid()
    requests = state_indices, query_start_loc, has_initial_state
    for tokens, slot, current in _iterate_requests(len(query), state, *requests):
        for t in range(tokens.start, tokens.stop):
            current *= decay[t, :, None, None]
            delta = (value[t, :, None].float() - key[t, :, None] @ current) * beta[t, :, None, None]
            current.addcmul_(key[t, :, :, None], delta)
            out[t] = (query[t, :, None] @ current)[:, 0]
        slot.copy_(current)
