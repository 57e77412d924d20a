"""What this machine has of Ascend's: nothing, its packages on a mock CANN, or an NPU."""

from importlib.util import find_spec

import pytest

from vllm_weft.ops.backends.ascend import synthetic_inputs
from vllm_weft.ops.samples import Inputs
from vllm_weft.ops.verification import find_failure

HAS_PACKAGES = all(map(find_spec, ("torch_npu", "vllm_ascend")))
HAS_NPU = False
if HAS_PACKAGES:
    import torch_npu

    HAS_NPU = torch_npu.npu.is_available()

needs_packages = pytest.mark.skipif(not HAS_PACKAGES, reason="needs Ascend's packages")
# The ops that have a kernel for NPUs.
OP_NAMES = (
    *("rms_norm", "npu_add_rms_norm_bias", "add_rms_norm_"),
    *("rotated", "rotary_embedding", "mrope"),
)


def samples(op, dtype, tokens=3, device="cpu"):
    """The op's samples that a kernel takes, each with all of its arguments."""
    given = (sample(Inputs(tokens, dtype, device)) for sample in op.samples.values())
    with_defaults = (op.fill_defaults(args) for args in given)
    return [args for args in with_defaults if not op.check(*args)]


def find_failures(op, run, args):
    """Those of the check that `run` must pass before its first call with `args`."""
    signature = synthetic_inputs.get_signature(op, args)
    cases = synthetic_inputs.create_cases(op, run, signature, args[0].device)
    return list(filter(None, map(find_failure, cases)))
