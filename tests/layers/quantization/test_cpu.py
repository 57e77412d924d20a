"""Quantized checkpoints through real engines, against transformers on the dequantized weights."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.quantize_checkpoint import create_quantization_config
from tests.support.engine import SMALL_ENGINE, generate, run_engine
from tests.support.models import VOCAB_SIZE, assert_matches_transformers, load_model, random_prompts
from tests.support.quantized_models import save_fp8_model, save_gpt_oss
from vllm_weft.layers.quantization.configs import WeftCpuCompressedTensorsConfig, WeftCpuFp8Config
from vllm_weft.layers.quantization.linear import WeftCpuFp8LinearMethod

PROMPTS = random_prompts(1, 3, 40)
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
COMPRESSED = "compressed-tensors"


def define_fp8(family, method, strategy, **options):
    return functools.partial(
        save_fp8_model, family=family, method=method, strategy=strategy, **options
    )


CHECKPOINTS = {
    "fp8-block": define_fp8("qwen3_moe", "fp8", "block"),
    "fp8-tensor": define_fp8("qwen3_moe", "fp8", "tensor", is_static=True),
    "compressed-channel": define_fp8("qwen3_moe", COMPRESSED, "channel"),
    "compressed-block": define_fp8("mixtral", COMPRESSED, "block"),
    "compressed-tensor": define_fp8("qwen2_moe", COMPRESSED, "tensor", is_static=True),
    "dense-block": define_fp8("qwen3", "fp8", "block"),
    "mla-block": define_fp8("deepseek_v3", "fp8", "block"),
    "gated-delta-net-block": define_fp8("qwen3_5_text", "fp8", "block"),
    "gpt-oss": functools.partial(save_gpt_oss, is_quantized=False),
    "gpt-oss-mxfp4": functools.partial(save_gpt_oss, is_quantized=True),
}


def count_packed_bytes(tensors):
    return sum(t.nbytes for t in tensors if t.dtype in (torch.float8_e4m3fn, torch.uint8))


def get_weight_bytes(worker):
    """The bytes of the packed parameters, and of all but MLA's absorbed projections."""
    parameters = [p for name, p in worker.get_model().named_parameters() if ".W_U" not in name]
    return count_packed_bytes(parameters), sum(parameter.nbytes for parameter in parameters)


def run_models_in_one_process(models, job, **arguments):
    """Imports take most of an eager engine's start. A `ValueError` is returned as its message.

    The first model must have experts if any has, since vLLM creates its process groups once.
    """

    def run_all(first_llm):
        from vllm import LLM

        results = [job(first_llm)]
        for model in models[1:]:
            try:
                results.append(job(LLM(str(model), **(SMALL_ENGINE | arguments))))
            except ValueError as error:
                results.append(str(error))
        return results

    arguments["enforce_eager"] = True
    return run_engine(models[0], run_all, env=IN_PROCESS, **arguments).result


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        # vLLM inspects each architecture in a new interpreter, and these have two.
        ["fp8-block", "compressed-channel", "fp8-tensor", "gpt-oss", "gpt-oss-mxfp4"],
        pytest.param(
            ["compressed-block", "compressed-tensor", "dense-block"], marks=pytest.mark.matrix
        ),
        pytest.param(["mla-block", "gated-delta-net-block"], marks=pytest.mark.matrix),
    ],
    ids=["common", "other", "attention"],
)
def test_checkpoints_stay_packed_and_match_transformers(tmp_path, names):
    checkpoints = [CHECKPOINTS[name](tmp_path / name) for name in names]

    results = run_models_in_one_process(
        [checkpoint.model for checkpoint in checkpoints],
        lambda llm: (generate(llm, PROMPTS), llm.collective_rpc(get_weight_bytes)[0]),
    )

    for checkpoint, (completions, weight_bytes) in zip(checkpoints, results, strict=True):
        assert_matches_transformers(checkpoint.dequantized, PROMPTS, completions)
        tensors = load_file(checkpoint.model / "model.safetensors").values()
        assert weight_bytes[0] == count_packed_bytes(tensors)
        assert weight_bytes[1] < 1.03 * sum(tensor.nbytes for tensor in tensors)


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["fp8-block", "gpt-oss", "gpt-oss-mxfp4"])
def test_compiled_decode_replays_cpu_graphs(tmp_path, name):
    def generate_and_count_replays(llm):
        completions = generate(llm, PROMPTS, 8)
        return completions, llm.collective_rpc(lambda worker: worker.model_graphs.num_replays)[0]

    checkpoint = CHECKPOINTS[name](tmp_path)
    run = run_engine(checkpoint.model, generate_and_count_replays, env=IN_PROCESS)

    assert_matches_transformers(checkpoint.dequantized, PROMPTS, run.result[0])
    # Of the decode steps, three warm up, record and verify the graph.
    assert run.result[1] == 3 * 7 - 3


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("name", "expert_parallel"),
    [
        ("fp8-tensor", False),
        ("compressed-channel", False),
        ("gpt-oss", False),
        ("compressed-block", True),
        ("gpt-oss-mxfp4", True),
    ],
)
def test_two_ranks(tmp_path, name, expert_parallel):
    arguments = {"enforce_eager": True, "enable_expert_parallel": expert_parallel}
    checkpoint = CHECKPOINTS[name](tmp_path)
    run = run_engine(
        checkpoint.model, lambda llm: generate(llm, PROMPTS), tensor_parallel_size=2, **arguments
    )

    assert_matches_transformers(checkpoint.dequantized, PROMPTS, run.result)


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["fp8-block", "gpt-oss-mxfp4"])
def test_two_compiled_ranks_with_sequence_parallelism_and_overlap(tmp_path, name):
    checkpoint = CHECKPOINTS[name](tmp_path)
    env = {"VLLM_WEFT_SP_MIN_TOKENS": "16", "VLLM_WEFT_OVERLAP_MIN_TOKENS": "16"}
    run = run_engine(
        checkpoint.model, lambda llm: generate(llm, PROMPTS), env=env, tensor_parallel_size=2
    )

    assert_matches_transformers(checkpoint.dequantized, PROMPTS, run.result)
    for pass_name in ("attention_prologue", "sequence_parallel", "collective_overlap"):
        assert (record := run.report.get_record(pass_name, 40))["rewrites"], record
    # Each of two layers has two projections and experts. gpt-oss's router is a fourth matmul.
    record = run.report.get_record("collective_overlap", 40)
    num_oversized = record["left_alone"].get(
        "merging a matmul's chunks would raise the peak memory", 0
    )
    assert (record["chunked_matmuls"], num_oversized) == (6, 2 if name == "gpt-oss-mxfp4" else 0)


@pytest.mark.matrix
def test_reloaded_weights_replace_the_scales(tmp_path):
    checkpoints = [CHECKPOINTS[name](tmp_path / name) for name in ("gpt-oss-mxfp4", "fp8-tensor")]

    def clear_reload_and_generate(llm):
        llm.apply_model(lambda model: [p.data.zero_() for p in model.parameters()] and None)
        llm.collective_rpc("reload_weights")
        return generate(llm, PROMPTS)

    results = run_models_in_one_process([c.model for c in checkpoints], clear_reload_and_generate)

    for checkpoint, completions in zip(checkpoints, results, strict=True):
        assert_matches_transformers(checkpoint.dequantized, PROMPTS, completions)


@pytest.mark.matrix
def test_bf16_error_is_that_of_the_dequantized_checkpoint(tmp_path):
    (prompt,) = random_prompts(200)

    def get_prompt_logprobs(llm):
        from vllm import SamplingParams

        params = SamplingParams(max_tokens=1, prompt_logprobs=VOCAB_SIZE)
        logprobs = llm.generate({"prompt_token_ids": prompt}, params)[0].prompt_logprobs
        return [
            [position[token].logprob for token in range(VOCAB_SIZE)] for position in logprobs[1:]
        ]

    checkpoints = [CHECKPOINTS[name](tmp_path / name) for name in ("gpt-oss-mxfp4", "dense-block")]
    models = [model for checkpoint in checkpoints for model in checkpoint]
    results = run_models_in_one_process(
        models, get_prompt_logprobs, dtype="bfloat16", max_logprobs=VOCAB_SIZE
    )

    for checkpoint, actual in zip(checkpoints, torch.tensor(results).split(2), strict=True):
        logprobs = load_model(checkpoint.dequantized)(torch.tensor([prompt])).logits.log_softmax(-1)
        error, baseline_error = (actual - logprobs[0, :-1]).abs().flatten(1).median(1).values
        assert error <= 1.1 * baseline_error


@pytest.mark.matrix
def test_unsupported_checkpoints_stop_start_up(tmp_path):
    def save_with_config(name, quantization_config):
        model = CHECKPOINTS["dense-block"](tmp_path / name).model
        config = json.loads((model / "config.json").read_text())
        config["quantization_config"] = quantization_config
        (model / "config.json").write_text(json.dumps(config))
        return model

    without_scale = CHECKPOINTS["fp8-block"](tmp_path / "without scale").model
    tensors = load_file(without_scale / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.2.up_proj.weight_scale_inv"]
    save_file(tensors, without_scale / "model.safetensors")
    quantized_head = create_compressed_config()
    quantized_head["config_groups"]["group_0"]["targets"] = ["re:.*lm_head"]
    models = {
        "LM head (lm_head)": save_with_config("head", quantized_head),
        "quantized weights (awq)": save_with_config(
            "awq", {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
        ),
        "type=int, num_bits=8": save_with_config("int8", create_compressed_config(type="int")),
        "swiglu_limit=5": save_gpt_oss(
            tmp_path / "limit", is_quantized=True, swiglu_limit=5.0
        ).model,
        "model.layers.1.mlp.experts, but it lacks a weight scale": without_scale,
    }
    valid = CHECKPOINTS["gpt-oss"](tmp_path / "valid").model

    _, *errors = run_models_in_one_process([valid, *models.values()], lambda _: "", dtype="half")

    for expected, error in zip(models, errors, strict=True):
        assert expected in error


def create_compressed_config(**weights):
    config = create_quantization_config(COMPRESSED, "channel", is_static=False)
    config["config_groups"]["group_0"]["weights"] |= weights
    return config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (create_compressed_config(type="int"), "type=int, num_bits=8"),
        (create_compressed_config(num_bits=4, strategy="group", group_size=32), "num_bits=4"),
        (create_compressed_config(strategy="group", group_size=32), "strategy=group"),
        (create_compressed_config(strategy="block", block_structure=[96, 128]), "96 x 128"),
        (create_compressed_config() | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        ({"quant_method": "fp8", "activation_scheme": "dynamic", "store_dtype": "mxfp4"}, "mxfp4"),
        ({"quant_method": "fp8", "moe_quant_algo": "NVFP4"}, "moe_quant_algo='NVFP4'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt=e5m2"),
        (create_compressed_config() | {"moe_sparsity_config": {"a": 1}}, "moe_sparsity_config"),
        (create_compressed_config() | {"format": "marlin-24"}, "format=marlin-24"),
    ],
)
def test_unsupported_scheme_is_rejected_by_name(config, message):
    is_fp8 = config["quant_method"] == "fp8"
    with pytest.raises(ValueError, match=f"does not support .*{message}"):
        (WeftCpuFp8Config if is_fp8 else WeftCpuCompressedTensorsConfig).from_config(config)


def test_linear_width_that_no_kernel_decodes_is_rejected():
    scheme = WeftCpuFp8Config(weight_block_size=[128, 128]).checkpoint_scheme
    with pytest.raises(ValueError, match="in_features=40"):
        WeftCpuFp8LinearMethod(scheme, "a").create_weights(None, 40, [128], 40, 128, torch.float32)


def edit_checkpoint(model, edit):
    """`edit(quantization_config, tensors)` changes both in place."""
    config = json.loads((model / "config.json").read_text())
    tensors = load_file(model / "model.safetensors")
    edit(config["quantization_config"], tensors)
    (model / "config.json").write_text(json.dumps(config))
    save_file(tensors, model / "model.safetensors")
    return model


@pytest.mark.slow
def test_checkpoints_as_publishers_write_them(tmp_path):
    parent = "model.layers.0.self_attn"
    partial_blocks = [
        define_fp8("qwen3_moe", "fp8", "block", moe_intermediate_size=320)(tmp_path / "experts"),
        define_fp8("qwen3", "fp8", "block", intermediate_size=320)(tmp_path / "mlp"),
    ]
    with_parent = CHECKPOINTS["dense-block"](tmp_path / "parent")

    def leave_out_parent(config, tensors):
        dequantized = load_file(with_parent.dequantized / "model.safetensors")
        config["modules_to_not_convert"] = [parent, *config.pop("ignored_layers")]
        for name in [name for name in tensors if name.startswith(parent)]:
            del tensors[name]
        tensors |= {name: w for name, w in dequantized.items() if name.startswith(parent)}

    def quantize_head(config, tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.float8_e4m3fn)
        tensors["lm_head.weight_scale_inv"] = torch.ones(3, 2)

    def add_stray_scale(config, tensors):
        tensors["model.layers.0.mlp.stacked.weight_scale_inv"] = torch.ones(1, 1)

    def ignore_one_expert(config, tensors):
        config["ignore"].append("model.layers.1.mlp.experts.2.up_proj")

    edit_checkpoint(with_parent.model, leave_out_parent)
    served = [*partial_blocks, with_parent]
    rejected = {
        message: edit_checkpoint(CHECKPOINTS[name](tmp_path / edit.__name__).model, edit)
        for message, name, edit in (
            ("experts that differ in quantization", "compressed-channel", ignore_one_expert),
            ("keeps unquantized: the LM head", "dense-block", quantize_head),
            ("vLLM's model has no parameter", "dense-block", add_stray_scale),
        )
    }

    results = run_models_in_one_process(
        [*(completion.model for completion in served), *rejected.values()],
        lambda llm: generate(llm, PROMPTS),
    )

    for checkpoint, completions in zip(served, results, strict=False):
        assert_matches_transformers(checkpoint.dequantized, PROMPTS, completions)
    for message, error in zip(rejected, results[len(served) :], strict=True):
        assert message in error


@pytest.mark.matrix
def test_two_ranks_split_the_blocks_of_linear_layers(tmp_path):
    checkpoint = define_fp8("qwen3", "fp8", "block", intermediate_size=320)(tmp_path)
    job = functools.partial(generate, prompts=PROMPTS)
    run = run_engine(checkpoint.model, job, tensor_parallel_size=2, enforce_eager=True)

    assert_matches_transformers(checkpoint.dequantized, PROMPTS, run.result)
