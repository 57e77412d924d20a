"""The engines of the GPU tests, and the checks that they share."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support.simulator import IS_SIMULATED

# Several engines fit one GPU.
GPU_ENGINE = {
    "dtype": "bfloat16",
    "kv_cache_memory_bytes": 8 << 20,
    "gpu_memory_utilization": 0.03,
    # It only chooses among tile sizes, and takes minutes.
    "enable_flashinfer_autotune": False,
    "worker_extension_cls": "tests.gpu.worker_extension.GpuTestExtension",
}
NUM_LOGPROBS = 20
KERNEL_OF_PASS = {
    "attention_prologue": "_attention_prologue",
    "decode_attention": "_attend_kv_splits",
    "expert_sum_norm": "_rms_norm",
    "few_token_linear": "_norm_linear",
    "moe_decode": "_gate_up_by_token",
    "moe_prefill": "_grouped_matmul",
    "norm_fp8": "_rms_norm",
}


def create_compilation_config(*capture_sizes, **options):
    if IS_SIMULATED:  # Inductor times its combo kernels, which takes minutes there.
        options["inductor_compile_config"] = {"combo_kernels": False}
    return options | {"cudagraph_capture_sizes": list(capture_sizes)}


def run_with_and_without_plugin(run):
    """The results of `run(env)` for the plugin and for stock vLLM, which run concurrently."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(run, [{}, {"VLLM_WEFT_DISABLE": "1"}]))


def assert_launched(pass_name, trace, stock_trace, min_launches):
    """Each trace is the GPU's own, from `stop_trace`, and includes CUDA graph replays."""
    kernel = KERNEL_OF_PASS[pass_name]
    assert stock_trace and kernel not in stock_trace
    assert trace.get(kernel, [0])[0] >= min_launches, (pass_name, sorted(trace))


def compute_errors(expected, top_logprobs):
    """`expected` has each step's distribution, and `top_logprobs` its logprobs by token id."""
    steps = zip(expected.tolist(), top_logprobs, strict=True)
    return torch.tensor([abs(row[t] - p) for row, top in steps for t, p in top.items()])
