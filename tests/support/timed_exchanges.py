"""A CPU worker's extension that records exchanges, and makes every calibrated feature win."""

from tests.support.exchange_recorder import ExchangeRecorder
from vllm_weft.selection.calibration import runner
from vllm_weft.selection.calibration.measurement import Measurement

runner.measure_case = lambda task, num_tokens, *_: Measurement(num_tokens, [2.0] * 3, [1.0] * 3)


class TimedExchanges(ExchangeRecorder):
    pass
