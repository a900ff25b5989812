"""Whatever is read back from disk is checked, and then made again or named."""

import shutil
from pathlib import Path

import pytest
import torch
from studies import add_record, planned

import ablations
from ablations import UserError, load_config
from ablations.data.prepared import prepare
from ablations.data.summary import summarise
from ablations.model.fast import kernels as compiled
from ablations.store.checkpoints import Weights, load_weights, save_weights
from ablations.store.files import cache_folder

DATA = load_config("toy", {"data.test": True}).data


@pytest.fixture
def cache(workdir, monkeypatch):
    """Use a copy of the prepared `toy` corpus."""
    prepare(DATA)
    for name in ("prepared", "kernels"):
        if (cache_folder() / name).exists():
            shutil.copytree(cache_folder() / name, workdir / "cache" / name)
    monkeypatch.setenv("ABLATIONS_CACHE", str(workdir / "cache"))
    return workdir / "cache"


def overwrite(pattern, content):
    for path in cache_folder().glob(pattern):
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 8 * 4)
            file.write(content)


@pytest.mark.parametrize(
    "name", ["target.ids", "source.lengths.npy", "source.keys.npy", "subwords.model", "dev.json"]
)
def test_a_changed_byte_in_a_prepared_corpus_is_named(cache, name):
    overwrite(f"prepared/*/{name}", b"Q")
    with pytest.raises(UserError, match="is damaged; delete it"):
        prepare(DATA)
        summarise(DATA)


@pytest.mark.parametrize("content", [bytes(8), b"\xff" * 8, bytes([9, 0, 0, 0]) * 200])
def test_a_released_corpus_has_no_checksums_and_is_checked_by_its_shape(cache, content):
    for path in cache.rglob("*.crc32"):
        path.unlink()
    prepare(DATA)
    overwrite("prepared/*/source.ids", content)
    with pytest.raises(UserError, match="is damaged; delete it"):
        prepare(DATA)


def test_a_changed_test_set_is_read_again(cache):
    before = prepare(DATA).held_out["test"].references
    for path in cache.glob("prepared/test-*.json"):
        path.write_bytes(path.read_bytes().replace(b" der ", b" die "))
    assert prepare(DATA).held_out["test"].references == before


def test_a_kernel_library_that_is_cut_off_is_built_again(kernels, cache):
    for path in cache.glob("kernels/*.so"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert compiled._library.__wrapped__(torch.float32).add_norm_forward


def test_another_runs_weights_are_refused(workdir):
    config, path = load_config("toy"), Path("weights.ckpt")
    save_weights(path, Weights(config, {}, [], {}))
    assert load_weights(path, load_config("toy", {"decode.beam": 1, "data.test": True}))
    with pytest.raises(UserError, match="another run's weights"):
        load_weights(path, config.with_seed(2))


def test_a_record_beside_another_runs_sentences_is_named(workdir):
    (plan := planned("heads", seeds=1)).save()
    first, second = (add_record(plan, job).id for job in plan.jobs[:2])
    shutil.copy(*map(plan.study.sentences_path, (first, second)))
    with pytest.raises(UserError, match=f"{second}.npz does not give the BLEU in {second}.json"):
        ablations.table3("toy")
