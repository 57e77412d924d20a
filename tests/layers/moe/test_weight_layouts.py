"""The expert kernels on weights that vLLM's own conversion has laid out for each MoE backend."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.oracle import unquantized

from tests.conftest import DEVICE, DEVICE_MARKS
from vllm_weft.layers.moe.support import W13_LAYOUTS
from vllm_weft.ops import backend_registry
from vllm_weft.ops.compare import assert_close
from vllm_weft.ops.experts import experts, get_max_decode_tokens
from vllm_weft.ops.samples import Inputs

pytestmark = DEVICE_MARKS

NUM_EXPERTS, TOP_K, HIDDEN_SIZE = 4, 2, 64


def convert_weights(backend, w13, w2):
    """Allocate, load and convert as `UnquantizedFusedMoEMethod` does. Padding starts as NaN."""
    size = w2.shape[2]
    _, padded_size = unquantized.unquantized_round_up_hidden_size_and_intermediate_size(
        backend, HIDDEN_SIZE, size
    )
    padding = padded_size - size
    w13 = functional.pad(w13.unflatten(1, (2, size)), (0, 0, 0, padding), value=torch.nan)
    config = SimpleNamespace(
        is_act_and_mul=True,
        activation=MoEActivation.SILU,
        intermediate_size_per_partition=padded_size,
        intermediate_size_per_partition_unpadded=size,
    )
    w2 = functional.pad(w2, (0, padding), value=torch.nan)
    return unquantized.convert_to_unquantized_kernel_format(backend, config, w13.flatten(1, 2), w2)


@pytest.mark.parametrize("num_tokens", [get_max_decode_tokens(NUM_EXPERTS, TOP_K), 9])
@pytest.mark.parametrize("intermediate_size", [40, 160])
@pytest.mark.parametrize("backend_name", W13_LAYOUTS)
def test_kernels_read_converted_weights(backend_name, intermediate_size, num_tokens):
    new = Inputs(num_tokens, torch.float32, DEVICE)
    w13 = new.randn(NUM_EXPERTS, 2 * intermediate_size, HIDDEN_SIZE, scale=0.1)
    w2 = new.randn(NUM_EXPERTS, HIDDEN_SIZE, intermediate_size, scale=0.1)
    x, (topk_weights, topk_ids) = (
        new.randn_per_token(HIDDEN_SIZE),
        new.randn_per_token(NUM_EXPERTS).topk(TOP_K),
    )
    gate, up = torch.einsum("th,tkih->tki", x, w13[topk_ids]).chunk(2, -1)
    hidden = functional.silu(gate) * up * topk_weights[..., None]
    expected = torch.einsum("tki,tkhi->th", hidden, w2[topk_ids])

    converted = convert_weights(unquantized.UnquantizedMoeBackend[backend_name], w13, w2)
    layout = "silu", None, *W13_LAYOUTS[backend_name]
    arguments = x, topk_weights, topk_ids.int(), *converted, *layout, None, None, 1e-6
    assert experts.check(*arguments) is None
    (actual,) = experts.launch(backend_registry.load_kernels("triton", experts.file), *arguments)

    assert_close(actual, expected)
