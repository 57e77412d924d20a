"""Sequence parallelism, overlap and PDL over NCCL, in CUDA graphs, on 2 and 4 GPUs."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import vllm_weft.ops  # noqa: F401
from tests.gpu.support import GPU_ENGINE, create_compilation_config
from tests.support import models
from tests.support.engine import SMALL_ENGINE, generate, run_engine, serve

pytestmark = pytest.mark.gpu

# Prompts of captured sizes, of sizes that are padded to one, and of sizes that no graph replays.
PROMPTS = models.random_prompts(1, 2, 3, 5, 7, 8, 41)
ENGINE = GPU_ENGINE | {
    "dtype": "float16",
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "tensor_parallel_size": 2,
    "enable_expert_parallel": True,
    "distributed_executor_backend": "mp",
    "disable_custom_all_reduce": True,
    "moe_backend": "triton",
}
NO_FUSED_ALL_REDUCE = {"pass_config": {"fuse_allreduce_rms": False}}
# Every expert is used, so that rounding cannot change a token's route.
MODEL_CONFIG = {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
}
# After the embedding, and after each layer's attention and MLP.
NUM_ALL_REDUCES = 1 + 2 * 2


@pytest.fixture
def model(tmp_path):
    return models.save_tiny_model("qwen3_moe", tmp_path / "model", **MODEL_CONFIG)


def assert_close_to_transformers(model, prompts, completions):
    """fp16 against fp32. One incorrect token's hidden state changes a logprob by over 0.1."""
    for prompt, completion in zip(prompts, completions, strict=True):
        steps = models.compute_logprobs(model, prompt, completion.tokens)
        expected = steps[range(len(steps)), completion.tokens].tolist()
        assert completion.logprobs == pytest.approx(expected, abs=0.03)


def assert_launches_are_safe(records):
    assert records
    for record in records:
        assert record["num_replays"], record
        assert not record.get("num_pdl_launches_after_collectives"), record
        assert not record["compiled_while_serving"], record


def assert_replayed_reduce_scatters(records):
    assert_launches_are_safe(records)
    assert all(record["num_captured_reduce_scatters"] for record in records), records


def generate_and_record(llm, embeddings=None):
    prompts = [{"prompt_embeds": embeddings[p]} for p in PROMPTS] if embeddings is not None else []
    llm.collective_rpc("mark_start_of_serving")
    completions = generate(llm, PROMPTS + prompts)
    return completions, llm.collective_rpc("get_launch_record"), llm.collective_rpc("pop_starts")


@pytest.mark.num_gpus(2)
@pytest.mark.parametrize("mode", ["VLLM_COMPILE", "NONE"])
def test_no_pdl_launch_follows_a_collective(model, mode):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only on Hopper do kernels launch with PDL by default")
    compilation = create_compilation_config(1, 8, mode=mode)
    run = run_engine(model, generate_and_record, compilation_config=compilation, **ENGINE)

    completions, records, _ = run.result
    assert_close_to_transformers(model, PROMPTS, completions)
    assert_launches_are_safe(records)
    for record in records:
        assert record["num_launches_after_collectives"] and record["num_captured_pdl_launches"]


# With prompt embeddings on, the lookup and its all-reduce lie outside the graph.
@pytest.mark.num_gpus(2)
@pytest.mark.parametrize("has_embeddings", [False, True])
def test_tensor_parallel_matches_transformers(model, has_embeddings):
    weight = models.load_model(model).get_input_embeddings().weight.detach().half()
    run = run_engine(
        model,
        functools.partial(generate_and_record, embeddings=weight if has_embeddings else None),
        env={"VLLM_WEFT_SP_MIN_TOKENS": "1"},
        # tp_size=2 divides none of these sizes.
        compilation_config=create_compilation_config(1, 3, 5, **NO_FUSED_ALL_REDUCE),
        enable_prompt_embeds=has_embeddings,
        **ENGINE,
    )

    completions, records, _ = run.result
    assert_close_to_transformers(model, PROMPTS * (1 + has_embeddings), completions)
    assert_replayed_reduce_scatters(records)
    for num_tokens in (1, 41):
        record = run.report.get_record("sequence_parallel", num_tokens)
        assert record["rewrites"] == NUM_ALL_REDUCES - has_embeddings, record
        assert record["bytes_per_token_after"] == record["bytes_per_token_before"]


@pytest.mark.num_gpus(4)
@pytest.mark.parametrize(
    "env", [{}, {"VLLM_WEFT_OVERLAP_MIN_TOKENS": "3"}], ids=["default", "overlap"]
)
def test_data_and_expert_parallel_match_transformers(model, env):
    compilation = create_compilation_config(2, 4, 8, **NO_FUSED_ALL_REDUCE)
    arguments = {"data_parallel_size": 2, "compilation_config": compilation}
    arguments = SMALL_ENGINE | ENGINE | arguments | {"api_server_count": 1}
    with serve(model, env=env | {"VLLM_SERVER_DEV_MODE": "1"}, engine_args=arguments) as server:
        server.call_workers("mark_start_of_serving")
        # One data-parallel rank is idle; then both work, on uneven batches.
        completions = [server.complete(prompt, dp_rank=0) for prompt in PROMPTS]
        with ThreadPoolExecutor() as pool:
            completions += pool.map(server.complete, PROMPTS, [0, 1, 0, 0, 0, 1, 1])
        records, report = server.call_workers("get_launch_record"), server.report

    assert_close_to_transformers(model, PROMPTS * 2, completions)
    assert_replayed_reduce_scatters(records)
    for rank in range(4):
        record = report.get_record("sequence_parallel", 1, rank)
        assert record["bytes_per_token_after"] < record["bytes_per_token_before"], record
        assert bool(report.get_record("collective_overlap", 41, rank)["rewrites"]) == bool(env)


def run_with_overlap(model, env, **arguments):
    """Returns the report, and the asynchronous collectives of each rank."""
    run = run_engine(
        model,
        generate_and_record,
        env=env | {"VLLM_WEFT_OVERLAP_MIN_TOKENS": "3"},
        compilation_config=create_compilation_config(1, 3, 8, **NO_FUSED_ALL_REDUCE),
        **ENGINE | arguments,
    )
    completions, records, starts = run.result
    assert_close_to_transformers(model, PROMPTS, completions)
    assert_launches_are_safe(records)
    assert starts[::2] == starts[1::2]
    for rank_starts in starts:
        assert {start["is_captured"] for start in rank_starts} == {False, True}
        assert all(start["is_on_side_stream"] for start in rank_starts)
        assert any(start["num_in_flight"] for start in rank_starts)
    return run.report, starts


@pytest.mark.num_gpus(2)
@pytest.mark.parametrize(
    ("env", "kinds"),
    [
        pytest.param({}, {"all_reduce"}, id="all_reduce"),
        pytest.param(
            {"VLLM_WEFT_SP_MIN_TOKENS": "3"},
            {"reduce_scatter", "all_gather"},
            id="sharded",
            marks=pytest.mark.gpu_ci,
        ),
    ],
)
def test_overlap_on_a_side_stream_matches_transformers(model, env, kinds):
    report, starts = run_with_overlap(model, env)

    assert {start["kind"] for start in starts[0]} == kinds
    record = report.get_record("collective_overlap", 41)
    assert record["rewrites"] == NUM_ALL_REDUCES * len(kinds), record


@pytest.mark.num_gpus(2)
@pytest.mark.parametrize(
    ("quantization", "env"),
    [("fp8", {}), ("fp8_per_block", {"VLLM_WEFT_INT8_MIN_TOKENS": "1"})],
    ids=["fp8", "block fp8, int8 collectives"],
)
def test_overlap_chunks_quantized_linear_layers(tmp_path, quantization, env):
    # Each rank has whole FP8 blocks.
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 4}
    sizes |= {"hidden_size": 256, "intermediate_size": 256}
    model = models.save_tiny_model("qwen3", tmp_path, num_hidden_layers=2, head_dim=64, **sizes)
    run = run_engine(
        model,
        lambda llm: (generate(llm, PROMPTS), llm.collective_rpc("pop_exchanges")[0]),
        env=env | {"VLLM_WEFT_OVERLAP_MIN_TOKENS": "3"},
        compilation_config=create_compilation_config(1, 8, **NO_FUSED_ALL_REDUCE),
        **ENGINE
        | {"enable_expert_parallel": False, "quantization": quantization, "dtype": "bfloat16"},
    )

    completions, exchanges = run.result
    record = run.report.get_record("collective_overlap", 41)
    assert (record["rewrites"], record["chunked_matmuls"]) == (NUM_ALL_REDUCES, 4 * 2), record
    assert {exchange["dtype"] for exchange in exchanges} == ({"torch.int8"} if env else set())
    errors = map(functools.partial(models.compute_logprob_errors, model), PROMPTS, completions)
    assert torch.cat(list(errors)).median() < 0.1


@pytest.mark.num_gpus(4)
def test_pipeline_parallel_matches_transformers(model):
    report, _ = run_with_overlap(model, {"VLLM_WEFT_SP_MIN_TOKENS": "3"}, pipeline_parallel_size=2)

    assert report.get_record("sequence_parallel", 41, rank=2)["rewrites"]
    assert all(report.get_record("collective_overlap", 41, rank)["rewrites"] for rank in range(4))


class FakeGroup:
    """A group whose peers hold this rank's data. It runs on the device, so it can be captured."""

    world_size = 2

    def __init__(self, rank):
        self.rank_in_group, self.device_communicator = rank, self

    def reduce_scatter(self, x, dim):
        return x.chunk(2, dim)[self.rank_in_group] * 2

    def all_gather(self, x, dim):
        return torch.cat((x, x), dim)


def run_all_collectives(x, residual):
    weft, num_tokens = torch.ops.weft, len(x)
    shard = weft.reduce_scatter_rows(x, 2)
    shard = shard + weft.maybe_chunk_residual(shard, residual) + 1
    weft.zero_padding_(shard, num_tokens)
    regathered = weft.gather_packed(weft.pack_own_rows(residual, 2), 2)
    return shard, weft.all_gather_rows(shard, num_tokens), regathered


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("num_tokens", [1, 4, 5])
def test_collective_ops_replay_in_a_cuda_graph(monkeypatch, rank, num_tokens):
    monkeypatch.setattr("vllm.distributed.parallel_state._TP", FakeGroup(rank))
    inputs = torch.zeros(2, num_tokens, 64, device="cuda")
    run_all_collectives(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run_all_collectives(*inputs)

    inputs.normal_()
    graph.replay()

    torch.testing.assert_close(results, run_all_collectives(*inputs.cpu()), check_device=False)
