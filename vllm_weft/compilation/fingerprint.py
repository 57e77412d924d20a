"""One hash of the sources, settings, plan and CPU features that can change a compiled graph."""

import hashlib

from vllm_weft import settings
from vllm_weft.selection.plan import get_plan
from vllm_weft.selection.source_hash import describe_cpu_target, hash_sources


def compute_fingerprint() -> str:
    values = {
        name: setting.get() for name, setting in settings.ALL.items() if setting.affects_graph
    }
    decisions = plan.describe_decisions() if (plan := get_plan()) else None
    factors = hash_sources(), values, decisions, describe_cpu_target()
    return hashlib.sha256(repr(factors).encode()).hexdigest()
