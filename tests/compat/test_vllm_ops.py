import inspect
import re

import pytest
import vllm
from vllm import _cpu_ops, _custom_ops
from vllm.compilation.passes.utility import fix_functionalization
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.quantization.utils import fp8_utils

from tests.compat.upstream import get_parameter_names
from vllm_weft.compat import vllm_ops
from vllm_weft.plugin.cpu import runner_ops


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (_custom_ops, vllm_ops.PER_TOKEN_FP8_QUANT),
        (fp8_utils, vllm_ops.PER_GROUP_FP8_QUANT),
        (fix_functionalization, "_C::rotary_embedding"),
    ],
)
def test_vllm_uses_the_native_op(module, name):
    assert re.search(rf"torch\.ops\.{name.replace('::', '.')}\b", inspect.getsource(module))


def test_baseline_kernels_keep_their_interfaces():
    assert get_parameter_names(_custom_ops.fused_qk_norm_rope)[:11] == [
        *("qkv", "num_heads_q", "num_heads_k", "num_heads_v", "head_dim", "eps"),
        *("q_weight", "k_weight", "cos_sin_cache", "is_neox", "position_ids"),
    ]
    names = get_parameter_names(_custom_ops.rms_norm_dynamic_per_token_quant)
    assert names[:6] == ["input", "weight", "epsilon", "quant_dtype", "scale_ub", "residual"]
    for name in vllm_ops._GATED_ACTIVATIONS.values():
        assert f"torch.ops._C.{name}" in inspect.getsource(activation)


def test_vllm_calls_each_supplied_runner_op(monkeypatch):
    names = []
    monkeypatch.setattr(runner_ops, "define_cpu_op", lambda op, **_: names.append(op.__name__))
    runner_ops.register_ops()

    called = set(re.findall(r"\._C\.(\w+)", inspect.getsource(_cpu_ops)))

    added_in_0_36 = {"cpu_topk_topp_exact"} if vllm.__version_tuple__ < (0, 36) else set()
    assert names and set(names) - called == added_in_0_36
