"""CPU graphs replay a function's kernels, and the wrapper uses only graphs that it has verified."""

import random
from types import SimpleNamespace

import pytest
import torch

from vllm_weft.ops import OPS
from vllm_weft.ops.backends.cpu import get_kernel
from vllm_weft.plugin.cpu import graph_wrapper
from vllm_weft.plugin.cpu.graph import CpuGraph
from vllm_weft.plugin.cpu.graph_wrapper import CpuGraphWrapper

python_calls = []
torch.library.define("weft_test::add_step", "(Tensor x) -> Tensor")


@torch.library.impl("weft_test::add_step", "cpu")
def add_step(x):
    python_calls.append(x)
    return x + len(python_calls)


RANDOM_STEPS = [
    lambda x, y: x + y,
    lambda x, y: x.t(),
    lambda x, y: x.t().contiguous(),
    lambda x, y: x.t().reshape(-1).view(8, 8),
    lambda x, y: x.clone().mul_(y),
    lambda x, y: x.to(torch.float32),
    lambda x, y: x.half().float(),
    lambda x, y: torch.zeros_like(x).add_(y),
    lambda x, y: torch.cat([x[:3], y[3:]]),
    lambda x, y: x.sort(1)[0],
    lambda x, y: torch.add(x, y, out=torch.empty(8, 8)),
    lambda x, y: OPS["rms_norm"](x, None, 1e-6),
    lambda x, y: OPS["linear"](x.tanh(), y.tanh().contiguous(), None),
    lambda x, y: OPS["npu_add_rms_norm_bias"](x, y, None, None, 1e-6)[2],
]


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_replay_on_new_values(seed):
    def run_program(x):
        rng, values = random.Random(seed), [x]
        for step in rng.choices(RANDOM_STEPS, k=16):
            values.append(step(rng.choice(values), rng.choice(values)))
        return values

    x = torch.randn(8, 8)
    graph = CpuGraph.record(lambda: run_program(x))

    assert not graph.error
    for _ in range(2):
        x.normal_()
        torch.testing.assert_close(graph.replay(), run_program(x.clone()), atol=0, rtol=0)


@pytest.mark.parametrize(("inlined_ops", "expected"), [([], 12), (["weft_test::add_step"], 11)])
def test_only_ops_that_are_not_inlined_run_their_python_again(inlined_ops, expected):
    python_calls.clear()
    x = torch.zeros(1)
    graph = CpuGraph.record(lambda: torch.ops.weft_test.add_step(x), inlined_ops)

    x.fill_(10)

    assert graph.replay().item() == expected


@pytest.mark.parametrize(
    ("function", "op"), [(lambda x: x * x.sum().item(), "item"), (torch.nonzero, "nonzero")]
)
def test_data_dependent_values_are_an_error(function, op):
    graph = CpuGraph.record(lambda: function(torch.ones(2)))
    assert graph.error == f"aten::{op} returns a data-dependent value"


def test_a_compilation_while_recording_is_an_error():
    function = torch.compile(lambda x: x.cos() + 2, backend="eager")
    assert CpuGraph.record(lambda: function(torch.ones(2))).error


def test_recording_ends_when_the_function_raises():
    with pytest.raises(RuntimeError, match="must match"):
        CpuGraph.record(lambda: torch.ones(2) + torch.ones(3))
    assert CpuGraph.record(lambda: torch.ones(2)).replay().tolist() == [1, 1]


def test_replay_rejects_a_tensor_that_owns_no_segment():
    with pytest.raises(ValueError, match="owner is not a result of graph_take_segment"):
        get_kernel("graph_replay_segment")(torch.ones(64, dtype=torch.uint8))


@pytest.fixture
def metadata(monkeypatch):
    metadata = SimpleNamespace(seq_lens=torch.zeros(1), causal=True)
    context = SimpleNamespace(attn_metadata={"layer": metadata}, slot_mapping={})
    context.batch_descriptor = SimpleNamespace(num_tokens=1)
    monkeypatch.setattr(graph_wrapper, "get_forward_context", lambda: context)
    return metadata


def create_module(forward):
    module = torch.nn.Module()
    module.forward = forward
    return module


def run_steps(wrapper, positions, num_steps):
    return [wrapper(positions=positions.fill_(step)).item() for step in range(num_steps)]


def test_wrapper_replays_from_the_fourth_step_while_inputs_keep_their_address(metadata):
    wrapper = CpuGraphWrapper(create_module(lambda positions: positions + metadata.seq_lens))
    positions = torch.zeros(1)
    assert run_steps(wrapper, positions, 5) == [0, 1, 2, 3, 4]
    assert wrapper.num_replays == 2

    metadata.seq_lens = torch.full((1,), 10.0)

    assert wrapper(positions=positions).item() == 14
    assert wrapper.num_replays == 2


@pytest.mark.parametrize(
    "model",
    [
        lambda positions: torch.full((1,), positions.item()),
        lambda positions: torch.from_numpy(positions.numpy() * 1),
    ],
    ids=["item", "outside the dispatcher"],
)
def test_wrapper_runs_the_model_if_a_graph_would_be_wrong(metadata, model):
    wrapper = CpuGraphWrapper(create_module(model))
    assert run_steps(wrapper, torch.zeros(1), 5) == [0, 1, 2, 3, 4]
    assert wrapper.num_replays == 0


def test_verification_leaves_inputs_and_buffers_as_one_run_does(metadata):
    def scale_in_place(positions):
        module.num_steps += 1
        return positions.mul_(12) + 0

    module = create_module(scale_in_place)
    module.register_buffer("num_steps", torch.zeros(1))
    wrapper = CpuGraphWrapper(module)

    assert run_steps(wrapper, torch.zeros(1), 5) == [0, 12, 24, 36, 48]
    assert (wrapper.num_replays, module.num_steps.item()) == (2, 5)
