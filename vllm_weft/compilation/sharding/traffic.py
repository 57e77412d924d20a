"""Counts the tensor-parallel collectives of an ATen graph, and the bytes that each rank sends."""

from collections import Counter
from collections.abc import Iterable

from torch import fx

from vllm_weft.compat.fx_ops import OpOverload
from vllm_weft.compilation.graphs import get_fake_value, get_tensors
from vllm_weft.compilation.sharding import token_ops
from vllm_weft.compilation.sharding.calls import get_op_calls
from vllm_weft.compilation.sharding.flow import is_tensor_parallel
from vllm_weft.compilation.sharding.plan import get_bytes_per_token

# For each op: its number of collectives, and how often a ring transfers each token.
_WEFT_OPS = {
    "weft::reduce_scatter_rows": (1, 1),
    "weft::all_gather_rows": (1, 1),
    "weft::gather_packed": (1, 1),
    "weft::reduce_scatter_norm_gather": (2, 2),
}
_VLLM_OPS = {"vllm::all_reduce": (1, 2), "vllm::all_gather": (1, 1), "vllm::reduce_scatter": (1, 1)}


def count_traffic(nodes: Iterable[fx.Node], tp_size: int, *, packed: bool = True) -> Counter[str]:
    """`packed=False` excludes the gathers at graph splits, which the original graph lacks."""
    totals: Counter[str] = Counter(collectives=0, bytes_per_token=0)
    for node in nodes:
        if not isinstance(node.target, OpOverload):
            continue
        for call in get_op_calls(node) or ():
            if call.name in _VLLM_OPS and is_tensor_parallel(call, call.name):
                num_collectives, num_transfers = _VLLM_OPS[call.name]
            elif call.name in _WEFT_OPS and (packed or call.name != "weft::gather_packed"):
                num_collectives, num_transfers = _WEFT_OPS[call.name]
            else:
                continue
            x = get_tensors(get_fake_value(node))[0]
            num_bytes = 0 if token_ops.get_token_axis(x) is None else get_bytes_per_token(x)
            totals.update(
                collectives=num_collectives,
                bytes_per_token=num_transfers * num_bytes * (tp_size - 1) // tp_size,
            )
    return totals
