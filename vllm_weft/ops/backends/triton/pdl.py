"""Decides whether a kernel may start before its predecessor in the stream has completed.

A collective may release its successor before its output is written, as FlashInfer's all-reduce
does. vLLM launches collectives in too many ways to list. So in a process that has any, a kernel
starts early only after another of the plugin's kernels, which a stream capture can prove.
"""

# Set by the platform in each worker of an engine that has several ranks.
has_collectives = False
# The capture and the graph node of the plugin's latest launch.
_last_launch: tuple[int, ...] | None = None


def _get_capture_dependencies(stream: int) -> tuple[int, ...] | None:
    """The capture's id and the nodes on which the next launch depends; None outside a capture."""
    from cuda.bindings import driver

    error, status, capture_id, _, nodes, *_ = driver.cuStreamGetCaptureInfo(stream)
    if error or status != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        return None
    return int(capture_id), *map(int, nodes)


def follows_own_kernel(stream: int) -> bool:
    return _last_launch is not None and _get_capture_dependencies(stream) == _last_launch


def record_launch(stream: int) -> None:
    global _last_launch
    _last_launch = _get_capture_dependencies(stream)
