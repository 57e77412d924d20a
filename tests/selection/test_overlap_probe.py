"""The region that calibration times for the overlap, on real ranks."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

from vllm_weft.ops import async_collectives
from vllm_weft.ops.verification import find_failure
from vllm_weft.selection.features import overlap_probe

HIDDEN_SIZE = 32


def run_probe(num_chunks):
    classes = ColumnParallelLinear, RowParallelLinear
    with set_current_vllm_config(VllmConfig()):
        layers = [cls(HIDDEN_SIZE, HIDDEN_SIZE, bias=False) for cls in classes * 2]
    for layer in layers:
        nn.init.normal_(layer.weight)
        layer.cpu_linear = nn.functional.linear
    model_config = SimpleNamespace(dtype=torch.float32, get_hidden_size=lambda: HIDDEN_SIZE)
    model = SimpleNamespace(
        config=SimpleNamespace(model_config=model_config),
        modules=list(nn.ModuleList([nn.Sequential(*layers)]).modules()),
        device_type="cpu",
    )
    stages = overlap_probe.find_stages(model)
    with mock.patch.object(
        async_collectives, "_start_work", wraps=async_collectives._start_work
    ) as start:
        failure = find_failure(overlap_probe.create_case(model, stages, 16, num_chunks))
    indices = [[layers.index(layer) for layer in stage] for stage in stages]
    return indices, failure, [len(call.args[0]) for call in start.call_args_list]


@pytest.mark.slow
@pytest.mark.parametrize("num_chunks", [2, 4])
def test_chunks_give_the_all_reduces_of_one_decoder_layer(ranks, num_chunks):
    for indices, failure, chunk_sizes in ranks.run(2, run_probe, num_chunks):
        # The output projection, the MLP, and the next layer's QKV projection.
        assert indices == [[1], [2, 3], [0]]
        assert failure is None
        assert chunk_sizes == [16 // num_chunks] * 2 * num_chunks
