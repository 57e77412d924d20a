from unittest import mock

from vllm import EngineArgs, envs

from tests.compat.upstream import get_source
from vllm_weft.compat.vllm_environment import declare_variable


def test_declared_variable_is_a_compile_factor():
    with mock.patch.dict(envs.environment_variables):
        declare_variable("VLLM_CONTRACT_TEST", lambda: "value")

        assert envs.compile_factors()["VLLM_CONTRACT_TEST"] == "value"


def test_validate_environ_is_called_on_the_platform_object():
    assert "current_platform.validate_environ(" in get_source(EngineArgs.create_engine_config)
