import inspect
import re

import pytest
from vllm import _cpu_ops, _custom_ops
from vllm.compilation.passes.utility import fix_functionalization
from vllm.model_executor.layers.quantization.utils import fp8_utils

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


def test_vllm_calls_each_supplied_runner_op(monkeypatch):
    names = []
    monkeypatch.setattr(runner_ops, "define_cpu_op", lambda op, **_: names.append(op.__name__))
    runner_ops.register_ops()

    called = set(re.findall(r"\._C\.(\w+)", inspect.getsource(_cpu_ops)))

    assert names and not set(names) - called
