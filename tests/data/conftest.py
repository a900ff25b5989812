import pytest


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """Give the test an empty cache of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ABLATIONS_CACHE", str(folder))
    return folder
