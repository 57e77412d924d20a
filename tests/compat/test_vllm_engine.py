import pytest
from vllm import EngineArgs
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.engine.core_client import AsyncMPClient, MPClient

from tests.compat.upstream import get_parameter_names, get_self_attributes, get_source


@pytest.mark.parametrize("step", [EngineCore.step, EngineCore.step_with_batch_queue])
def test_each_step_passes_its_scheduler_output_positionally(step):
    assert "self.scheduler.update_from_output(scheduler_output," in "".join(
        get_source(step).split()
    )
    assert "total_num_scheduled_tokens" in SchedulerOutput.__annotations__


def test_a_utility_is_any_method_of_the_engine_core():
    assert "getattr(self, method_name)" in get_source(EngineCoreProc._handle_client_request)
    assert "core_engines" in get_self_attributes(AsyncMPClient.call_utility_all_async)
    assert "engine_ranks_managed" in get_self_attributes(MPClient.__init__)


def test_async_llm_gets_its_client_index_by_keyword():
    assert "client_index" in get_parameter_names(AsyncLLM.__init__)
    assert "client_index=client_index" in get_source(AsyncLLM.from_vllm_config)
    assert {"log_stats", "engine_core"} <= get_self_attributes(AsyncLLM.__init__)


def test_create_engine_config_builds_the_config():
    assert "VllmConfig(" in get_source(EngineArgs.create_engine_config)
