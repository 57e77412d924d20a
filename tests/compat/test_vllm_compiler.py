from vllm.compilation import backends, caching, decorators, piecewise_backend

from tests.compat.upstream import get_parameter_names, get_source


def test_patched_methods_keep_their_signatures():
    finalize_loading = caching.VllmSerializableFunction.finalize_loading

    assert get_parameter_names(backends.VllmBackend.__call__) == ["self", "graph", "example_inputs"]
    assert get_parameter_names(finalize_loading) == ["self", "vllm_config"]


def test_patched_methods_are_called_as_expected():
    call = get_source(backends.VllmBackend.__call__)
    assert call.index("self.graph = graph") < call.index("split_graph(graph,")
    assert "get_pass_manager_cls()" in get_source(backends.VllmBackend.__init__)
    for method in (backends.CompilerManager.compile, backends.CompilerManager.load):
        assert "self.loaded_artifacts[cache_key] = compiled_graph" in get_source(method)
    compile_ranges = get_source(piecewise_backend.PiecewiseBackend.compile_all_ranges)
    assert "compiler_manager.compile(" in compile_ranges
    assert "compile_range=range_entry.compile_range" in compile_ranges
    load = get_source(decorators._try_load_aot_compiled_fn)
    assert ".finalize_loading(model.vllm_config)" in load
