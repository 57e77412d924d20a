"""Ascend-shaped models, and their way through vLLM's and vllm-ascend's compilers on one rank."""

import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
import vllm_ascend.ops  # noqa: F401  (registers its custom ops)
from torch import Tensor, nn
from vllm import ModelRegistry, ir
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.model_executor.models.utils import sequence_parallel_chunk
from vllm.platforms import current_platform
from vllm_ascend.compilation import graph_fusion_pass_manager
from vllm_ascend.ops import register_custom_ops
from vllm_ascend.ops.layernorm import AscendGemmaRMSNorm, AscendRMSNorm
from vllm_ascend.platform import NPUPlatform
from vllm_ascend.utils import enable_custom_op

from tests.ascend.machine import HAS_NPU
from tests.ascend.ranks import MAX_NUM_TOKENS, Run
from vllm_weft.selection.calibration import calibrator
from vllm_weft.selection.plan import set_plan

DEVICE = "npu" if HAS_NPU else "cpu"
WIDTH = 64
TOKEN_COUNTS = (1, 2, 3, 5, 999, 1001)


@torch.library.custom_op("weft_test::attention", mutates_args=("out",))
def attention(x: Tensor, out: Tensor) -> None:
    """Mixes tokens, and writes to a buffer that it is given, as vLLM's does."""
    out.copy_((x + x.roll(1, 0)).tanh())


@support_torch_compile(dynamic_arg_dims={"x": 0})
class Model(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "", body=None) -> None:
        super().__init__()
        group = get_tp_group()
        self.body, self.group, self.ranks = body, group.unique_name, group.world_size
        self.norm, self.gemma = AscendRMSNorm(WIDTH), AscendGemmaRMSNorm(WIDTH)
        torch.manual_seed(100)
        self.norm.weight.data, self.norm.bias, self.gemma.weight.data = (
            torch.randn(3, WIDTH) / 4 + 1
        )
        self.norm.bias = nn.Parameter(self.norm.bias.clone())
        self.register_buffer("scale", torch.full((WIDTH,), 8.0))
        torch.manual_seed(group.rank_in_group)
        self.register_buffer("matrix", torch.randn(WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x: Tensor):
        return self.body(self, x)

    def attend(self, x):
        out = torch.empty_like(x)
        torch.ops.weft_test.attention(x, out)
        return self.project(out)

    def project(self, x):
        return torch.ops.vllm.all_reduce(x @ self.matrix, group_name=self.group)

    def gather(self, shard, tokens):
        return torch.ops.vllm.all_gather(shard, 0, self.ranks, self.group)[:tokens]


def dense(m, x):
    h, residual = m.norm.forward_oot(x), x
    for _ in range(2):
        h, residual = m.norm.forward_oot(m.attend(h), residual)
        h, residual = m.norm.forward_oot(m.project(h.relu()), residual)
    return h


def moe(m, x):
    h, residual = m.norm.forward_oot(m.attend(x), x)
    h = m.gather(sequence_parallel_chunk(h) @ m.matrix, x.shape[0])
    h = m.norm.forward_oot(h, residual)[0]
    # Sharding this all-reduce removes no collective.
    return m.norm.forward_oot(m.project(h))


def every_norm(m, x):
    y, rstd, total = torch.ops._C_ascend.npu_add_rms_norm_bias(
        m.project(x), x, m.norm.weight, m.norm.bias, 1e-2
    )
    h, residual = m.gemma.forward_oot(m.project(y * rstd), total)
    h = m.gemma.forward_oot(m.project(h) + residual)
    return m.norm.forward_oot(m.project(h))


def quantized(m, x):
    """Quantizes integers, which no order of summation can round differently."""
    h = torch.ops.vllm.all_reduce(x.round(), group_name=m.group)
    static = torch.ops.vllm.quantize(h, 1 / m.scale, m.scale, m.scale)
    h = torch.ops.vllm.all_reduce((x * 3).round(), group_name=m.group)
    dynamic, scale = torch.ops.npu.npu_dynamic_quant(h)
    return static.roll(1, 0), dynamic.roll(1, 0), scale.roll(1, 0)


def maybe_reduced(m, x):
    h = x @ m.matrix
    torch.ops.vllm.maybe_all_reduce_tensor_model_parallel(h, "reduces")
    h = m.norm.forward_oot(h) @ m.matrix
    torch.ops.vllm.maybe_all_reduce_tensor_model_parallel(h, "dispatch has reduced")
    return m.norm.forward_oot(h)


def already_sharded(m, x):
    h = m.norm.forward_oot(m.attend(x), x)[0]
    shard = torch.ops.vllm.reduce_scatter(h.repeat(m.ranks, 1), 0, m.ranks, m.group)
    return m.norm.forward_oot(shard)


def high_peak_order(m, x):
    wide = [x.repeat(1, 8) * scale for scale in (1, 2, 3)]
    return sum(tensor.sum(1, keepdim=True) for tensor in wide) + x


def cat_then_mutate(m, x):
    first, second = x.sin(), x.cos()
    joined = torch.cat((first, second))
    torch.ops.weft_test.attention(x, first)
    return joined * 2, first * 2


def two_streams(m, x):
    with torch.fx.traceback.annotate({"stream": 1}):
        h = m.attend(x)
    return high_peak_order(m, m.norm.forward_oot(h))


def ir_ops(m, x):
    h = ir.ops.rms_norm(x, m.norm.weight, 1e-6)
    query, key = ir.ops.fused_add_rms_norm.maybe_inplace(h, x * 2, m.norm.weight, 1e-6)
    positions = torch.arange(x.shape[0], device=x.device) % WIDTH
    return ir.ops.rotary_embedding(
        positions, query, key, WIDTH, m.norm.weight.expand(WIDTH, -1), True
    )


class _Architecture(nn.Module):
    """What vLLM asks of a model class. A registered one spares it a subprocess."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


def make_config(
    directory: Path, *, npugraph_ex=True, is_moe=False, split=True, **args
) -> VllmConfig:
    ModelRegistry.register_model("WeftTestForCausalLM", _Architecture)
    family = transformers.Qwen3MoeConfig if is_moe else transformers.Qwen3Config
    model = directory / f"model-{os.getpid()}"
    family(architectures=["WeftTestForCausalLM"], hidden_size=WIDTH).save_pretrained(model)
    # vllm-ascend's own fusions compile Triton kernels for the device.
    fusions = dict.fromkeys(("fuse_norm_quant", "fuse_qknorm_rope", "fuse_muls_add"), False)
    options = {"ascend_compilation_config": {"enable_npugraph_ex": npugraph_ex, **fusions}}
    piecewise = {"cudagraph_mode": "PIECEWISE", "splitting_ops": ["weft_test::attention"]}
    defaults = {
        "skip_tokenizer_init": True,
        "dtype": "float32",
        "max_model_len": MAX_NUM_TOKENS,
        "max_num_batched_tokens": MAX_NUM_TOKENS,
        "tensor_parallel_size": 2,
        "distributed_executor_backend": "mp",
        "compilation_config": piecewise if split else {"cudagraph_mode": "FULL_DECODE_ONLY"},
        "additional_config": options | args.pop("additional_config", {}),
    }
    return EngineArgs(str(model), **defaults | args).create_engine_config()


def check(body: str, directory: Path, env: dict[str, str], options: dict) -> Run:
    """Compile a model as the engine would, and hold it to its eager self at each token count."""
    report = directory / f"report-{os.getpid()}.jsonl"
    report.unlink(missing_ok=True)
    env = {"VLLM_CACHE_ROOT": str(directory), "VLLM_WEFT_REPORT": str(report), **env}
    torch._dynamo.reset()
    set_plan(None)  # An earlier test in this process has set one.
    assert enable_custom_op()
    # In the place of the MoE layers that say whether their dispatch has reduced their output.
    dispatch = mock.patch.multiple(
        register_custom_ops,
        _routed_output_is_reduced="reduces".__ne__,
        get_forward_context=lambda: SimpleNamespace(no_compile_layers={"reduces": None}),
    )
    # FlashComm1 adds a matmul and reduce-scatter fusion, which needs HCCL and has no switch.
    no_fusion = mock.patch.object(graph_fusion_pass_manager, "enable_sp", return_value=False)
    # Calibration needs a worker, and a device that computes. The plan is then its candidates.
    no_calibration = mock.patch.object(calibrator, "calibrate", lambda _, candidates: candidates)
    with mock.patch.dict(os.environ, env), dispatch, no_fusion, torch.inference_mode():
        config = make_config(directory, **options)
        config.parallel_config.rank = get_tp_group().rank_in_group
        config.kernel_config.ir_op_priority.set_default()
        ir.set_default_torch_wrap(config.compilation_config.ir_enable_torch_wrap)
        context = override_forward_context(create_forward_context(None, config))
        with set_current_vllm_config(config), context:
            model = Model(vllm_config=config, body=globals()[body]).to(DEVICE)
            # As the executor does, but for the attention backend's block size.
            with mock.patch.object(NPUPlatform, "update_block_size_for_backend"), no_calibration:
                current_platform.update_block_size_for_backend(config)
            for tokens in (MAX_NUM_TOKENS, *TOKEN_COUNTS):
                x = torch.randn(tokens, WIDTH, generator=torch.Generator().manual_seed(tokens))
                x = x.to(DEVICE)
                torch.testing.assert_close(model(x), model.forward(x), atol=2e-4, rtol=2e-4)
    run = Run(map(json.loads, report.read_text().splitlines()))
    run.cache_directory = config.compilation_config.cache_dir
    return run
