import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import hypothesis
import pytest
import services
import torch
from wandb_server import serving

from ablations.model.fast.kernels import usable
from ablations.store.files import cache_folder

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
hypothesis.settings.load_profile("seeded")

MAKE_VARIABLES = ("ARGS", "CONFIG", "DEVICES", "JOBS", "SEEDS", "SETTLE", "STUDY")


def pytest_configure(config):
    """Keep every test away from the user's cache, mirror and W&B account, and off the network."""
    torch.set_num_threads(1)
    gc.disable()  # until the tests are collected: imports leave no garbage to look for
    if hasattr(config, "workerinput"):  # workers inherit the rest, and so fill one cache
        return
    for name in list(os.environ):
        if name.startswith(("ABLATIONS_", "WANDB_", "MAKE")) or name in MAKE_VARIABLES:
            del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every command compiles the package anew
    scratch = tempfile.TemporaryDirectory()
    config.add_cleanup(scratch.cleanup)
    home = Path(scratch.name)
    os.environ.update(
        ABLATIONS_CACHE=str(home / "cache"),
        ABLATIONS_OFFLINE="1",
        GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
        LOKY_MAX_CPU_COUNT="1",  # commands that each took every core would crawl side by side
        NETRC=str(home / "netrc"),
        WANDB_BASE_URL="http://127.0.0.1:9",
        WANDB_CACHE_DIR=str(home / "wandb"),
        WANDB_CONFIG_DIR=str(home / "wandb"),
        WANDB_ERROR_REPORTING="false",
    )


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_runtest_setup(item):
    for name, is_installed in services.INSTALLED.items():
        if item.get_closest_marker(name.lower()) and not is_installed():
            pytest.skip(f"{name} is not installed")
    if item.get_closest_marker("slow") and "slow" not in item.config.option.markexpr:
        pytest.skip("slow: run `make test-slow`")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def _fresh_torch():
    torch.manual_seed(0)
    yield
    torch.set_flush_denormal(False)  # commands turn it on, and hypothesis then draws no floats


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """Work in an empty folder, and afterwards forget the modules that were imported from it."""
    monkeypatch.chdir(tmp_path)
    known = set(sys.modules)
    yield tmp_path
    for name in sys.modules.keys() - known:
        if str(getattr(sys.modules[name], "__file__", "")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """Give the test a cache of its own, empty but for the kernels, which take seconds to build."""
    folder, kernels = tmp_path_factory.mktemp("cache"), cache_folder() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    (folder / "kernels").symlink_to(kernels)
    monkeypatch.setenv("ABLATIONS_CACHE", str(folder))
    return folder


@pytest.fixture
def no_wandb(monkeypatch):
    """Logging offline takes a second or more a run."""
    monkeypatch.setenv("WANDB_MODE", "disabled")


@pytest.fixture
def own_parts(workdir):
    """Put the example of each kind of plug-in in the working directory."""
    for path in Path(__file__).parents[1].glob("examples/own_parts/*.*"):
        shutil.copy(path, workdir)


@pytest.fixture(params=["c", "fused", "plain"])
def each_path(request, monkeypatch):
    """Run a test with all the fast forms, with those that need no compiler, and with none."""
    if request.param == "plain":
        monkeypatch.setenv("ABLATIONS_FAST", "0")
    elif request.param == "fused":
        monkeypatch.setenv("ABLATIONS_KERNELS", "0")
    else:
        request.getfixturevalue("kernels")


@pytest.fixture
def kernels():
    if not shutil.which(os.environ.get("CC", "cc")):
        pytest.skip("no C compiler")
    assert usable(torch.empty(0))
    assert usable(torch.empty(0, dtype=torch.bfloat16))


@pytest.fixture
def wandb_server():
    with serving() as server:
        yield server
