"""Ranks that run vllm-ascend: on NPUs where there are some, and else on CPUs with mocks."""

from unittest import mock

from tests.ascend.machine import HAS_NPU
from tests.support import ranks
from tests.support.engine import Report

MAX_NUM_TOKENS = 1024


class Run(Report):
    """What one rank reported as it compiled a model."""

    cache_directory: str

    def get_record(self, name: str, tokens: int = MAX_NUM_TOKENS) -> dict:
        return super().get_record(name, tokens)


class AscendRanks(ranks.RankPool):
    def _start(self) -> None:
        with mock.patch.object(ranks, "_serve", _serve):
            super()._start()


def _over_hccl(function):
    return lambda *args, **kwargs: function(*["hccl" if a == "gloo" else a for a in args], **kwargs)


def _serve(rank: int, *rest) -> None:
    import torch
    from vllm.config import VllmConfig
    from vllm.distributed import parallel_state

    if HAS_NPU:
        from vllm_ascend.ascend_config import init_ascend_config

        torch.npu.set_device(rank)
        init_ascend_config(VllmConfig())
        for name in ("init_distributed_environment", "init_model_parallel_group"):
            setattr(parallel_state, name, _over_hccl(getattr(parallel_state, name)))
    else:
        from tests.ascend import stand_ins

        stand_ins.install()
    ranks._serve(rank, *rest)
