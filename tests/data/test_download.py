import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ablations.data.download import DataUnavailable, fetch

GOOD = b"Ein Hund rennt.\n" * 99
SHA256 = hashlib.sha256(GOOD).hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve `tmp_path` on loopback, with downloads allowed and an empty cache."""
    monkeypatch.setenv("ABLATIONS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("ABLATIONS_OFFLINE")
    for folder in ("upstream", "mirror/corpus"):
        (tmp_path / folder).mkdir(parents=True)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


def get(server):
    return fetch("corpus", "file", SHA256, f"{server}/upstream")


def test_a_download_is_cached(server, tmp_path):
    (tmp_path / "upstream/file").write_bytes(GOOD)
    get(server)
    (tmp_path / "upstream/file").unlink()
    assert get(server).read_bytes() == GOOD


@pytest.mark.parametrize("remote", [False, True])
def test_a_mirror_is_a_folder_or_a_url(server, tmp_path, monkeypatch, remote):
    (tmp_path / "mirror/corpus/file").write_bytes(GOOD)
    monkeypatch.setenv("ABLATIONS_MIRROR", f"{server if remote else tmp_path}/mirror/")
    assert get(server).read_bytes() == GOOD


def test_a_wrong_mirror_and_a_damaged_cache_give_way_to_upstream(server, tmp_path, monkeypatch):
    (tmp_path / "mirror/corpus/file").write_bytes(b"other")
    (tmp_path / "upstream/file").write_bytes(GOOD)
    monkeypatch.setenv("ABLATIONS_MIRROR", str(tmp_path / "mirror"))
    get(server).write_bytes(GOOD[:5])
    assert get(server).read_bytes() == GOOD


@pytest.mark.parametrize("content", [b"", GOOD[:-9], b"<html>Sign in</html>"])
def test_a_wrong_download_is_never_cached(server, tmp_path, content):
    (tmp_path / "upstream/file").write_bytes(content)
    with pytest.raises(DataUnavailable, match="wrong checksum"):
        get(server)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_offline_downloads_nothing_and_says_what_to_do(server, tmp_path, monkeypatch):
    (tmp_path / "upstream/file").write_bytes(GOOD)
    monkeypatch.setenv("ABLATIONS_OFFLINE", "1")
    with pytest.raises(DataUnavailable, match=r"(?s)ABLATIONS_OFFLINE.*ABLATIONS_MIRROR"):
        get(server)
