import pytest

from tests.ascend.machine import needs_packages
from vllm_weft.compat import vllm_ascend

pytestmark = needs_packages


@pytest.mark.parametrize("npugraph_ex", [True, False])
def test_each_compile_mode_has_its_hook(npugraph_ex):
    from vllm.plugins import load_general_plugins

    load_general_plugins()

    assert vllm_ascend.get_missing_hook_reason(npugraph_ex=npugraph_ex) is None
