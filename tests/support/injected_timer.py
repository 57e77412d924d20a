"""A worker extension whose import replaces calibration's timer, and can break GPU kernels.

TEST_SPEEDUPS is a JSON list of rules. The first whose fields all match a measurement gives its
`speedup`; `shape` matches as a substring. TEST_FAULTS maps a Triton kernel's name to a fault.
"""

import json
import os
import signal
from dataclasses import replace

import torch
from vllm.distributed import get_world_group

from tests.gpu.worker_extension import GpuTestExtension
from vllm_weft.ops.backends.triton.launch import Kernel
from vllm_weft.selection.calibration import calibrator, runner
from vllm_weft.selection.calibration.measurement import Measurement
from vllm_weft.selection.plan import get_plan

RULES = json.loads(os.environ.get("TEST_SPEEDUPS", "[]"))
FAULTS = json.loads(os.environ.get("TEST_FAULTS", "{}"))
measured, retained_bytes = [], []


def measure_case(task, num_tokens, case, device_type, measure=runner.measure_case):
    if os.environ.get("TEST_RUNS_TIMER"):  # To prove that both sides can be captured.
        runner._NUM_ROUNDS = runner._NUM_COLLECTIVE_ROUNDS = 1
        measure(task, num_tokens, replace(case, num_calls=1), device_type)
    measured.append(task.feature)
    fields = {"feature": task.feature, "variant": task.variant, "rank": get_world_group().rank}
    speedup = next(
        rule["speedup"]
        for rule in RULES
        if all(rule.get(name, value) == value for name, value in fields.items())
        and rule.get("shape", "") in task.shape
        and num_tokens in rule.get("tokens", [num_tokens])
    )
    return Measurement(num_tokens, [1.0] * 3, [1 / speedup] * 3)


def launch_kernel(kernel, num_programs, *args, call=Kernel.__call__, **kwargs):
    fault = FAULTS.get(kernel.jit.__name__)
    if fault == "compile":
        from triton.runtime.errors import PTXASError

        raise PTXASError("injected")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    call(kernel, num_programs, *args, **kwargs)
    if fault == "wrong":
        args[0].mul_(1.05)


def calibrate(model, candidates, calibrate=calibrator.calibrate):
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    plan = calibrate(model, candidates)
    retained_bytes.append(torch.cuda.memory_reserved() - before)
    return plan


calibrator.calibrate = calibrate
runner.measure_case, Kernel.__call__ = measure_case, launch_kernel


class InjectedTimer(GpuTestExtension):
    def describe_calibration(self):
        return {"plan": repr(get_plan()), "num_measurements": len(measured)}

    def get_retained_bytes(self):
        return retained_bytes[0]
