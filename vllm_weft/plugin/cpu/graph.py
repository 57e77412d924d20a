"""Records a function's kernel calls and replays them; see csrc/cpu/graph.cpp."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_weft.compat.inductor_kernels import intercept_cpp_kernels
from vllm_weft.ops.backends.cpu import get_kernel


@dataclass
class CpuGraph:
    """As with a CUDA graph, a replay reads the recorded inputs' memory and overwrites `output`."""

    output: Any = None
    # Why the graph must not replay, or an empty string.
    error: str = ""
    # Segments of dispatcher calls, and Inductor's kernels between them.
    _calls: list[tuple[Callable[..., None], tuple[Any, ...]]] = field(default_factory=list)

    @classmethod
    def record(cls, function: Callable[[], Any], inlined_ops: Sequence[str] = ()) -> "CpuGraph":
        """Run `function`. The Python code of `inlined_ops` is not replayed, only its calls."""
        graph = cls()
        get_kernel("graph_begin")(list(inlined_ops))
        try:
            with intercept_cpp_kernels(graph._record_kernel):
                graph.output = function()
            graph._end_segment()
        finally:
            graph.error = get_kernel("graph_end")()
        return graph

    def replay(self) -> Any:
        for function, args in self._calls:
            function(*args)
        return self.output

    def _end_segment(self) -> bool:
        """False inside a recorded op, whose replay runs its inner kernels."""
        segment = get_kernel("graph_take_segment")()
        if segment is not None and segment.numel():
            self._calls.append((get_kernel("graph_replay_segment"), (segment,)))
        return segment is not None

    def _record_kernel(self, kernel: Callable[..., None], *args: Any) -> None:
        if self._end_segment():
            self._calls.append((kernel, args))
        kernel(*args)
