import pytest


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache of the test's own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ABLATIONS_CACHE", str(folder))
    return folder
