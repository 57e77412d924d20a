"""A worker extension whose import makes the CPU's linear layers wrong from 16 tokens."""

from vllm_weft.ops.linear import linear

_linear = linear.overload


def _run_faulty_linear(x, weight, bias):
    out = _linear(x, weight, bias)
    return out * 1.1 if len(x) >= 16 else out


linear.overload = _run_faulty_linear


class Extension:
    pass
