"""Imported by a worker, this records each asynchronous collective as it starts."""

import torch

from vllm_weft.ops import async_collectives

starts, start_work = [], async_collectives._start_work


def record_start(x, kind):
    work = start_work(x, kind)
    starts.append(
        {
            "kind": kind,
            "shape": list(x.shape),
            "num_in_flight": len(async_collectives._pending),
            "is_on_side_stream": getattr(work, "event", None) is not None,
            "is_captured": x.is_cuda and torch.cuda.is_current_stream_capturing(),
        }
    )
    return work


async_collectives._start_work = record_start


class OverlapRecorder:
    def pop_starts(self):
        recorded, starts[:] = list(starts), []
        return recorded
