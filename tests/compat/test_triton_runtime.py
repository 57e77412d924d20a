from unittest import mock

from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import CompiledKernel

from tests.compat.upstream import get_self_attributes
from vllm_weft.compat.triton_runtime import (
    copy_without_pdl,
    has_backend,
    has_block_batching,
    load_launcher,
)


def test_backends_are_found_by_name():
    assert has_backend("nvidia") or has_backend("ascend")
    assert not has_backend("unknown")
    assert has_block_batching() == has_backend("ascend")


def test_launcher_receives_the_arguments_of_a_triton_launch():
    compiled = mock.Mock()
    compiled.launch_metadata.return_value = None
    with mock.patch("triton.knobs.runtime", launch_enter_hook=None, launch_exit_hook=None):
        CompiledKernel.__getitem__(compiled, (3, 1, 1))("x", "y", stream=7)

    launcher, metadata = load_launcher(compiled)
    launcher(3, 1, 1, 7, *metadata, "x", "y")
    expected, actual = compiled.run.call_args_list
    assert actual == expected
    assert isinstance(CompiledKernel.run, property)


def test_launcher_reads_its_pdl_attribute_at_each_launch():
    launcher = object.__new__(CudaLauncher)
    launcher.launch_pdl = True

    assert (copy_without_pdl(launcher).launch_pdl, launcher.launch_pdl) == (False, True)
    assert "launch_pdl" in get_self_attributes(CudaLauncher.__call__)
