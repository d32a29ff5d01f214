"""A save that dies, fails or races leaves the old checkpoint or the new one."""

import itertools
import os
import random
import signal
import stat
import time
from contextlib import ExitStack

import pytest
import torch

import torchstow as stow
from sample_trees import SUFFIXES
from torchstow.formats import registry
from torchstow.storage import atomic, system

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
KINDS = [(suffix, shard) for suffix in SUFFIXES for shard in (None, 200_000)]


def generation(number):
    return {f"w{i}": torch.full((25_000,), float(number)) for i in range(6)} | {"number": number}


def whole(path):
    tree = stow.load(path)
    number = tree.pop("number")
    assert len(tree) == 6
    assert all((tensor == number).all() for tensor in tree.values())
    return number


def fork(work):
    if pid := os.fork():
        return pid
    try:
        torch.set_num_threads(1)
        work()
        os._exit(0)
    finally:
        os._exit(1)


def finish(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def visible_only(folder):
    names = os.listdir(folder)
    return not any(name.startswith(".") or name.count(".") == 2 for name in names) and len(names) in (1, 4)


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "shard"), KINDS)
@pytest.mark.posix
def test_fifty_kills(tmp_path, suffix, shard):
    path, rng, interrupted = tmp_path / f"x{suffix}", random.Random(0), 0
    stow.save(generation(0), path, max_shard_size=shard)
    for _ in range(50):
        before, (reader, writer) = whole(path), os.pipe()

        def keep_saving(before=before, writer=writer):
            for number in itertools.count(before + 1):
                stow.save(generation(number), path, max_shard_size=shard)
                os.write(writer, b".")

        pid = fork(keep_saving)
        os.close(writer)
        os.read(reader, 1)
        time.sleep(rng.uniform(0, 0.015))
        os.kill(pid, signal.SIGKILL)
        assert finish(pid) == -signal.SIGKILL
        os.close(reader)
        assert whole(path) > before
        interrupted += not visible_only(tmp_path)
    assert interrupted
    stow.save(generation(0), path, max_shard_size=shard)
    assert visible_only(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"), [(None, None), (None, 200_000), (200_000, None), (200_000, 200_000), (100_000, 200_000)]
)
@pytest.mark.posix
def test_a_kill_before_each_step(tmp_path, old, new):
    path, outcomes = tmp_path / "x.safetensors", []
    for step in itertools.count():
        stow.save(generation(0), path, max_shard_size=old)

        def save_and_die(step=step):
            calls = itertools.count()
            for name in ("fsync", "replace", "link", "unlink"):

                def call(*args, real=getattr(os, name), **options):  # noqa: B008
                    if next(calls) == step:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return real(*args, **options)

                setattr(os, name, call)
            stow.save(generation(1), path, max_shard_size=new)

        code = finish(fork(save_and_die))
        outcomes.append(whole(path))
        if code != -signal.SIGKILL:
            break
    assert (code, outcomes[0], outcomes[-1]) == (0, 0, 1)
    assert outcomes == sorted(outcomes)
    assert visible_only(tmp_path)


@pytest.mark.parametrize(("suffix", "shard"), KINDS)
@pytest.mark.posix
def test_a_full_disk(tmp_path, suffix, shard):
    path = tmp_path / f"x{suffix}"
    stow.save(generation(0), path, max_shard_size=shard)

    def save_under_a_limit():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))
        with pytest.raises(OSError, match="was not changed"):
            stow.save(generation(1), path, max_shard_size=shard)

    assert finish(fork(save_under_a_limit)) == 0
    assert whole(path) == 0
    assert visible_only(tmp_path)


@pytest.mark.parametrize(("suffix", "shard"), KINDS)
def test_saving_over_a_mapped_file(tmp_path, suffix, shard):
    path = tmp_path / f"x{suffix}"
    stow.save(generation(1), path, max_shard_size=shard)
    mapped = stow.load(path, mmap=True)
    stow.save(mapped, path, max_shard_size=shard)
    assert whole(path) == 1
    stow.save(generation(2), path, max_shard_size=shard)
    assert whole(path) == 2
    assert (mapped["w5"] == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("shard", [None, 200_000])
@pytest.mark.posix
def test_two_writers_and_a_reader(tmp_path, shard):
    path = tmp_path / "x.pt"
    stow.save(generation(0), path, max_shard_size=shard)
    writers = [
        fork(lambda n=n: [stow.save(generation(n), path, max_shard_size=shard) for _ in range(15)])
        for n in (1, 2)
    ]
    assert {whole(path) for _ in range(60)} <= {0, 1, 2}
    assert list(map(finish, writers)) == [0, 0]
    assert whole(path)
    assert visible_only(tmp_path)


def test_a_reader_never_mixes_two_sets(tmp_path, monkeypatch):
    stow.save(generation(0), tmp_path, max_shard_size=200_000)
    calls, real = itertools.count(), registry.sniff

    def overtaken(source):
        if next(calls) == 1:
            stow.save(generation(1), tmp_path, max_shard_size=200_000)
        return real(source)

    monkeypatch.setattr(registry, "sniff", overtaken)
    assert whole(tmp_path) == 1


def test_without_hard_links_the_interim_names_stay(tmp_path, monkeypatch):
    def refuse(*args):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    for number in range(3):
        stow.save(generation(number), tmp_path, max_shard_size=200_000)
        assert (whole(tmp_path), len(os.listdir(tmp_path))) == (number, 4)


@pytest.mark.posix
def test_data_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    steps, replace = [], os.replace
    monkeypatch.setattr(
        os, "fsync", lambda fd: steps.append("folder" if stat.S_ISDIR(os.fstat(fd).st_mode) else "file")
    )
    monkeypatch.setattr(os, "replace", lambda *paths: steps.append("rename") or replace(*paths))
    stow.save({}, tmp_path / "x.pt")
    assert steps == ["file", "rename", "folder"]


@pytest.mark.posix
def test_mode_and_link_are_kept(tmp_path):
    real, link = tmp_path / ("long" * 62 + ".pt"), tmp_path / "link.pt"
    (tmp_path / "usual").touch()
    stow.save(generation(0), real)
    assert real.stat().st_mode == (tmp_path / "usual").stat().st_mode
    real.chmod(0o640)
    link.symlink_to(real)
    stow.save(generation(1), link)
    assert (link.is_symlink(), whole(real), stat.S_IMODE(real.stat().st_mode)) == (True, 1, 0o640)


@pytest.mark.posix
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(stow.CheckpointError, match="pipe"):
        stow.save({}, tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("can_exchange", [True, False])
def test_replacing_a_folder(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(system, "swap", lambda a, b: False)
    for number in range(2):
        with atomic.replace_folder(tmp_path / "run") as new:
            stow.save(generation(number), new)
    with pytest.raises(KeyboardInterrupt), atomic.replace_folder(tmp_path / "run"):
        raise KeyboardInterrupt
    assert (whole(tmp_path / "run"), os.listdir(tmp_path)) == (1, ["run"])
    (tmp_path / "run").rename(atomic.previous(tmp_path / "run"))  # as if killed between two renames
    assert whole(tmp_path / "run") == 1


def test_a_save_does_not_list_the_folder_that_it_goes_to(tmp_path, monkeypatch):
    listed = []
    for name in ("listdir", "scandir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, real=real: listed.append(str(path)) or real(path))
    atomic.replace_bytes(tmp_path / "x", b"1")
    assert listed
    assert str(tmp_path) not in listed


@pytest.mark.posix
def test_a_forked_child_that_unwinds_leaves_its_parents_work(tmp_path):
    with ExitStack() as held:
        stage = held.enter_context(atomic.staging(tmp_path / "x"))
        assert finish(fork(held.close)) == 0
        assert atomic.unfinished_in(tmp_path) == {"x"}
        atomic.remove_leftovers(tmp_path / "x")
        assert stage.is_dir()
    assert not os.listdir(tmp_path)
