import pytest

from ablations.store.files import cache_folder


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """Give the test a cache of its own, empty but for the kernels, which take seconds to build."""
    folder, kernels = tmp_path_factory.mktemp("cache"), cache_folder() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    (folder / "kernels").symlink_to(kernels)
    monkeypatch.setenv("ABLATIONS_CACHE", str(folder))
    return folder
