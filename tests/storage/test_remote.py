"""URLs: against a real S3 API and a web server, both on loopback, and fsspec's in-memory file system."""

import functools
import http.server
import io
import os
import signal
import threading
import traceback
import zipfile
from concurrent.futures import Future
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

import torchstow as stow
from sample_trees import SUFFIXES, assert_same
from torchstow import cli
from torchstow.storage import upload
from torchstow.storage.locations import locate
from torchstow.text import masked

GOLDEN = Path(__file__).parents[1] / "golden"


def state(value, count=3, size=1000):
    return {f"{i}.weight": torch.full((size,), float(value + i)) for i in range(count)}


def names(url):
    fs, path = fsspec.core.url_to_fs(url)
    fs.invalidate_cache()
    return sorted(Path(name).name for name in fs.find(path))


@pytest.mark.filterwarnings("error::torchstow.TorchstowWarning")
@pytest.mark.parametrize("shard", [None, 5000])
@pytest.mark.parametrize("name", ["x.pt", "x.safetensors", "run/"])
def test_every_verb_takes_a_url(url, name, shard, capsys):
    path = f"{url}/{name}"
    for value in range(2):
        stow.save(state(value), path, max_shard_size=shard)
    assert len(names(url)) == (4 if shard else 1)
    assert_same(stow.load(path), state(1))
    assert stow.verify(path)
    assert stow.inspect(path).elements == 3000
    half = stow.convert(path, f"{url}/half.pt", dtype=torch.float16)
    assert (half, stow.diff(path, half, ignore_dtype=True)) == (f"{url}/half.pt", [])
    assert cli.main(["verify", path]) == 0
    layer = stow.load_model(lambda: nn.LayerNorm(1000, bias=False), path, key="2")
    assert layer.weight.mean() == 3


def test_a_distributed_folder_is_read_from_a_bucket(url):
    fs, path = fsspec.core.url_to_fs(url)
    for file in (GOLDEN / "distributed-1").iterdir():
        fs.put_file(str(file), f"{path}/run/{file.name}")
    assert stow.verify(f"{url}/run")
    assert not stow.diff(f"{url}/run", GOLDEN / "distributed-1")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_only_what_is_needed_is_fetched(s3, server, suffix):
    tree = {"model": state(0, 2), "rest": state(0, 198, 50_000)}
    stow.save(tree, path := f"{s3}/x{suffix}")
    for read in (stow.inspect, functools.partial(stow.load, key="model")):
        server.requests.clear()
        read(path)
        assert len(server.requests) <= 8
        assert sum(size for _, size in server.requests) < 2_000_000
    server.requests.clear()
    assert_same(stow.load(path), tree)
    assert len(server.requests) <= 16
    assert sum(size for _, size in server.requests) < 41_000_000


@pytest.mark.parametrize(("old", "new"), [(None, None), (5000, 5000), (None, 5000), (5000, None)])
def test_an_interrupted_upload_leaves_the_old_checkpoint(s3, server, old, new):
    path = f"{s3}/run/"
    stow.save(state(0), path, max_shard_size=old)
    for allowed in range(4 if new else 1):
        puts = iter(range(100))
        server.fails = lambda method, _, puts=puts, allowed=allowed: (
            method == "PUT" and next(puts) >= allowed and ("403 Forbidden", "AccessDenied")
        )
        with pytest.raises(PermissionError):
            stow.save(state(1), path, max_shard_size=new)
        assert_same(stow.load(path), state(0))
    server.fails = lambda method, path: None
    stow.save(state(2), path, max_shard_size=new)
    assert len(names(s3)) == (4 if new else 1)


def test_a_passing_failure_is_retried(s3, server):
    failures = dict.fromkeys(("PUT", "GET"), ("503 Slow Down", "SlowDown"))
    server.fails = lambda method, path: path.endswith(".pt") and failures.pop(method, None)
    stow.save(state(0), f"{s3}/x.pt")
    assert_same(stow.load(f"{s3}/x.pt"), state(0))
    assert not failures


def test_a_web_server_without_ranges(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    stow.save(state(0), tmp_path / "x.pt", max_shard_size=5000)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{web.server_port}"
        assert_same(stow.load(f"{address}/x.pt.index.json?token=secret"), state(0))
        with pytest.raises(FileNotFoundError) as caught:
            stow.load(f"{address}/gone.pt?token=secret")
        assert "secret" not in str(caught.value)
        with pytest.raises(stow.UnsupportedError, match="only be read"):
            stow.save({}, f"{address}/y.pt")
        web.shutdown()


def test_an_address_that_cannot_be_used_is_never_a_local_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(stow.UnsupportedError, match="pip install gcsfs"):
        stow.save({}, "gs://bucket/run/")
    with pytest.raises(stow.UnsupportedError, match="nosuch://"):
        stow.save({}, "nosuch://bucket/run/")
    with pytest.raises(ValueError, match="pathlib"):
        stow.save({}, Path("s3://bucket/run/"), max_shard_size="1GB")
    assert not os.listdir()


def test_saving_to_an_open_file(tmp_path):
    stow.save(state(0), buffer := io.BytesIO())
    assert_same(torch.load(io.BytesIO(buffer.getvalue())), state(0))
    with open(tmp_path / "x.safetensors", "wb") as file:
        stow.save(state(0), file)
    assert stow.inspect(tmp_path / "x.safetensors").format == "safetensors"
    with pytest.raises(ValueError, match="several files"):
        stow.save(state(0), buffer, max_shard_size=10)


class Hosts(MemoryFileSystem):
    """As with SFTP, the host and the password are options of the file system, and no part of a path."""

    protocol, stores = "hosts", {}

    def __init__(self, host, password):
        super().__init__()
        if password != "hunter2":
            raise PermissionError(f"hosts://me:{password}@{host} refused the password")
        self.store, self.pseudo_dirs = self.stores.setdefault(host, ({}, [""]))

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(urlsplit(path).path if "://" in path else path)

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {"host": urlsplit(path).hostname, "password": urlsplit(path).password}


@pytest.mark.parametrize("chain", ["", "simplecache::", "filecache::"])
def test_a_host_and_a_chain_are_kept(chain):
    fsspec.register_implementation("hosts", Hosts)
    folder = f"{chain}hosts://me:hunter2@host{len(chain)}/run"
    with stow.Run(folder, keep_last=1) as run:
        for step in (1, 2):
            run.save(step, state(step))
    assert run.path(2).startswith(f"{folder}/")
    assert "hunter2" not in repr(run)
    assert_same(stow.load(run.path(2)), state(2))
    for value in (3, 4):  # a cache must not answer with the file that was replaced
        stow.save(state(value), f"{folder}/last.pt")
        assert_same(stow.load(f"{folder}/last.pt"), state(value))
    assert stow.convert(f"{folder}/last.pt", f"{folder}/out/") == f"{folder}/out/model.safetensors"


def test_a_file_in_an_archive_finds_its_neighbours(url):
    stow.save(state(0), "set.pt", max_shard_size=5000)
    with fsspec.open(f"{url}/all.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name in os.listdir():
            archive.write(name)
            os.unlink(name)
    address = f"zip://set.pt::{url}/all.zip"
    assert locate(address).with_name("b").address == f"zip://b::{url}/all.zip"
    assert_same(stow.load(address), state(0))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("sftp://me:p/@ss@host/a.pt: gone", "sftp://me:***@host/a.pt: gone"),
        ("'https://token@host:80/a?sig=1&b=2'.", "'https://***@host:80/a?***'."),
        ("zip://a.pt::ftp://me:secret@host/all.zip", "zip://a.pt::ftp://me:***@host/all.zip"),
        *[
            (text, text)
            for text in ("hf://a/b@main/c", "http://host:80/a@b", "abfs://box@account/a", "C:/a?b")
        ],
    ],
)
def test_only_secrets_are_masked(text, shown):
    assert masked(text) == masked(shown) == shown


@pytest.mark.parametrize(
    "address",
    [
        "hosts://me:hunter2@host/missing.pt",
        "hosts://me:hunter2-mistyped@host/a.pt",
        "nosuch://me:hunter2@host/a.pt",
        Path("https://me:hunter2@host/a.pt"),
    ],
)
def test_no_error_shows_a_password(address):
    fsspec.register_implementation("hosts", Hosts)
    with pytest.raises((OSError, ValueError, stow.CheckpointError)) as caught:
        stow.load(address)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("shard", [None, 5000])
def test_a_name_is_no_pattern(url, shard):
    stow.save(state(9), f"{url}/lr0/x.pt")  # what the pattern would match
    for value in range(2):
        stow.save(state(value), f"{url}/lr[0.1]/x.pt", max_shard_size=shard)
    assert_same(stow.load(f"{url}/lr[0.1]/x.pt"), state(1))
    assert_same(stow.load(f"{url}/lr0/x.pt"), state(9))
    assert len(names(url)) == (5 if shard else 2)


@pytest.mark.parametrize("slash", ["", "/"])
def test_a_folder_made_in_the_s3_console_is_a_folder(s3, slash):
    for key in ("model/", "run/"):
        fsspec.filesystem("s3").call_s3("put_object", Bucket=s3.removeprefix("s3://"), Key=key)
    assert list(locate(f"{s3}/model{slash}").iterdir()) == []
    stow.save(state(0), f"{s3}/model{slash}")
    assert_same(stow.load(f"{s3}/model{slash}"), state(0))
    with stow.Run(f"{s3}/run{slash}") as run:
        run.save(1, state(1))
    assert_same(stow.load(run.path(1)), state(1))


@pytest.mark.parametrize("failure", [PermissionError, KeyboardInterrupt])
def test_a_failed_upload_leaves_no_parts(s3, server, monkeypatch, failure):
    monkeypatch.setattr(upload, "_PART", 5 << 20)  # the least that S3 takes
    stow.save(old := state(0, size=1 << 20), path := f"{s3}/x.pt")
    with monkeypatch.context() as patch:
        if failure is PermissionError:
            puts = iter(range(100))
            server.fails = lambda method, _: method == "PUT" and next(puts) and ("403 No", "AccessDenied")
        else:
            patch.setattr(Future, "result", lambda *args: signal.raise_signal(signal.SIGINT))
        with pytest.raises(failure):
            stow.save(state(1, size=1 << 20), path)
    assert "Uploads" not in fsspec.filesystem("s3").call_s3("list_multipart_uploads", Bucket=s3[5:])
    assert_same(stow.load(path), old)
