import torch

from vllm_weft.compat.inductor_kernels import intercept_cpp_kernels


def test_every_cpp_kernel_is_intercepted_inside_the_context_alone():
    function, x, calls = torch.compile(lambda x: x.sin() + 1), torch.ones(4), []
    expected = function(x)

    def call_on_zeros(kernel, source, output):
        calls.append(source)
        kernel(torch.zeros_like(source), output)

    with intercept_cpp_kernels(call_on_zeros):
        assert function(x).tolist() == [1] * 4

    assert torch.equal(function(x), expected)
    assert len(calls) == 1
