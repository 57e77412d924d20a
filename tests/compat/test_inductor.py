import torch
from torch.fx.experimental.proxy_tensor import make_fx

from vllm_weft.compat.inductor import FakeTensor, cache_dir, write_atomic


def test_traced_values_are_fake_tensors():
    graph = make_fx(lambda x: x.neg(), tracing_mode="fake")(torch.ones(1)).graph

    assert isinstance(next(iter(graph.nodes)).meta["val"], FakeTensor)


def test_cache_dir_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    assert cache_dir() == str(tmp_path)


def test_write_atomic_replaces_the_file(tmp_path):
    path = tmp_path / "directory" / "file"
    write_atomic(str(path), "old", make_dirs=True)

    with path.open() as old_file:
        write_atomic(str(path), "new", make_dirs=True)
        assert (old_file.read(), path.read_text()) == ("old", "new")
