"""WMT14 from a loopback server with small archives of the real layout, and bad connections."""

import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from corpora import sentences, training_text

from ablations import load_config
from ablations.data import download, wmt14
from ablations.data.download import DataUnavailable, fetch
from ablations.data.prepared import prepare

TRAIN = [sentences(100), [*sentences(100, 100), ("", "Leer")], [("One\rline.", "Eine Zeile.")]]
DEV, TEST = [("AT&T <said> so.", "Ja &amp; nein."), *sentences(3, 300)], list(sentences(4, 310))
FILE = bytes(range(256)) * 2000
MD5 = hashlib.md5(FILE).hexdigest()


class Server(BaseHTTPRequestHandler):
    def do_GET(self):
        content, script = self.server.files.get(self.path), self.server.script
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.asked.append((self.path, start))
        act = script.pop(0) if script else "serve"
        if act == "hang up":
            return
        if content is None or act == "busy" or start >= len(content):
            self.send_error(404 if content is None else 503 if act == "busy" else 416)
            return
        start = 0 if act == "ignore range" else start
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(content[start : start + 2**16 if act == "cut" else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(cache, workdir, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("ABLATIONS_OFFLINE")
    monkeypatch.setattr(download, "_PAUSES", (0, 0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as httpd:
        httpd.files, httpd.script, httpd.asked = {"/file": FILE}, [], []
        httpd.url = f"http://127.0.0.1:{httpd.server_port}"
        monkeypatch.setattr(wmt14, "URL", httpd.url)
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        yield httpd
        httpd.shutdown()


@pytest.fixture
def archives(server, monkeypatch):
    small = {}
    for archive, pairs in zip(wmt14.ARCHIVES, [*TRAIN, DEV, TEST], strict=True):
        members = {"training/europarl-v7.fr-en.en": "Another language.\n"}
        for name, lines in zip(archive.members, zip(*pairs, strict=True), strict=True):
            if name.endswith(".sgm"):
                segments = (f'<seg id="{n}">{line} </seg>' for n, line in enumerate(lines, 1))
                lines = ['<srcset setid="x">', "<doc docid=a&b>", "<p>", *segments, "</doc>"]
            members = {name: "".join(f"{line}\n" for line in lines)} | members
        file = io.BytesIO()
        with tarfile.open(fileobj=file, mode="w:gz") as tar:
            for name, text in members.items():
                info = tarfile.TarInfo(name)
                info.size = len(text.encode())
                tar.addfile(info, io.BytesIO(text.encode()))
        content = server.files[f"/{archive.folder}/{archive.name}"] = file.getvalue()
        sha256 = archive.sha256 and hashlib.sha256(content).hexdigest()
        small[archive._replace(md5=hashlib.md5(content).hexdigest(), sha256=sha256)] = content
    monkeypatch.setattr(wmt14, "ARCHIVES", list(small))
    return {archive.name: content for archive, content in small.items()}


@pytest.mark.parametrize("place", ["upstream", "mirror url", "mirror folder", "by hand"])
def test_the_paper_config_prepares_its_corpus(server, archives, cache, workdir, monkeypatch, place):
    if place == "mirror url":
        server.files = {f"/m/wmt14/{name}": content for name, content in archives.items()}
        monkeypatch.setenv("ABLATIONS_MIRROR", f"{server.url}/m")
    elif place != "upstream":
        folder = cache / "downloads/wmt14" if place == "by hand" else workdir / "wmt14"
        folder.mkdir(parents=True)
        for name, content in archives.items():
            (folder / name).write_bytes(content)
        monkeypatch.setenv("ABLATIONS_MIRROR", str(workdir))
    config = load_config("paper", {"data.vocab_size": 200}).data
    data = prepare(config)
    assert training_text(data) == [*sentences(200), ("One line.", "Eine Zeile.")]
    for held_out, pairs in zip(data.held_out.values(), (DEV, TEST), strict=True):
        assert list(zip(held_out.source_lines, held_out.references, strict=True)) == pairs
    prepare(config)
    assert len(server.asked) == (5 if place in ("upstream", "mirror url") else 0)
    assert not [path for path in (cache / "downloads/wmt14").iterdir() if path.is_dir()]


def test_a_wrong_archive_prepares_nothing(server, archives, cache):
    server.files["/wmt13/training-parallel-commoncrawl.tgz"] = archives["dev.tgz"]
    with pytest.raises(DataUnavailable, match=r"(?s)commoncrawl\.tgz: wrong checksum.*dev\.tgz"):
        prepare(load_config("paper").data)
    assert not list(cache.glob("downloads/wmt14/*commoncrawl*"))
    assert not [path for path in (cache / "prepared").iterdir() if path.is_dir()]


def get(server):
    return fetch("corpus", "file", MD5, server.url).read_bytes()


def test_a_download_carries_on_for_as_long_as_it_gets_further(server):
    server.script = ["hang up", "busy", *["cut"] * 6, "busy"]
    assert get(server) == FILE
    assert [start // 2**16 for _, start in server.asked] == [0, 0, 0, 1, 2, 3, 4, 5, 6, 6]


def test_the_next_command_resumes_what_was_cut_off(server, cache):
    server.script = ["cut", "busy", "busy", "busy"]
    with pytest.raises(DataUnavailable, match="HTTP 503"):
        get(server)
    assert not (cache / "downloads/corpus/file").exists()
    assert get(server) == FILE
    assert server.asked[-1] == ("/file", 2**16)


def test_a_server_that_cannot_resume_is_read_from_the_start(server):
    server.script = ["cut", "ignore range"]
    assert (get(server), len(server.asked)) == (FILE, 2)


@pytest.mark.parametrize("kept", [b"wrong", FILE, FILE + b"more"], ids=["wrong", "whole", "long"])
def test_whatever_was_kept_the_right_file_results(server, cache, kept):
    (cache / "downloads/corpus").mkdir(parents=True)
    (cache / "downloads/corpus/file.partial").write_bytes(kept)
    assert get(server) == FILE


def test_a_missing_file_is_not_asked_for_again(server):
    server.files = {}
    with pytest.raises(DataUnavailable, match="HTTP 404"):
        get(server)
    assert len(server.asked) == 1


@pytest.mark.parametrize("terminal", ["1", "0"])
def test_a_slow_download_shows_its_progress(server, monkeypatch, capsys, terminal):
    monkeypatch.setattr("ablations.data.progress._QUIET_SECONDS", 0)
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal == "1")
    monkeypatch.setenv("TERM", "xterm")
    get(server)
    out, err = capsys.readouterr()
    assert (out, "Downloading file" in err, "512.0 kB" in err) == ("", True, terminal == "1")
