"""Imported by a worker, this records each exchange, and hides its results until the wait.

Until then the outputs hold NaN or -1, so that a use which does not wait gives wrong logprobs.
"""

import torch

from vllm_weft.layers.moe import chunked_dispatch
from vllm_weft.ops import exchange, int8_collectives

exchanges, in_flight = [], set()


def start_exchange(communicator, messages, compute_result):
    rank, index = communicator.rank_in_group, object()
    hidden = [exchange.Message(x, list(map(torch.empty_like, y))) for x, y in messages]
    pairs = [
        pair
        for message, hidden_message in zip(messages, hidden, strict=True)
        for peer, pair in enumerate(zip(message.outputs, hidden_message.outputs, strict=True))
        if peer != rank
    ]
    for output, _ in pairs:
        output.fill_(torch.nan if output.is_floating_point() else -1)

    def reveal_outputs():
        in_flight.remove(index)
        for output, received in pairs:
            output.copy_(received)
        return compute_result()

    work, x = exchange.start_exchange(communicator, hidden, reveal_outputs), messages[0].inputs[0]
    exchanges.append(
        {
            "dtype": str(x.dtype),
            "num_in_flight": len(in_flight),
            "is_on_side_stream": getattr(work, "event", None) is not None,
            "is_captured": x.is_cuda and torch.cuda.is_current_stream_capturing(),
        }
    )
    in_flight.add(index)
    return work


chunked_dispatch.start_exchange = int8_collectives.start_exchange = start_exchange


class ExchangeRecorder:
    def pop_exchanges(self):
        assert not in_flight
        recorded, exchanges[:] = list(exchanges), []
        return recorded
