import functools

import pytest

from tests.support.models import save_tiny_model


@pytest.fixture(scope="session")
def get_tiny_model(tmp_path_factory):
    """Maps a model family to the directory of its tiny model."""
    return functools.cache(lambda family: save_tiny_model(family, tmp_path_factory.mktemp(family)))
