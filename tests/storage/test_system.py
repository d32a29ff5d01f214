"""What only one system does, with that system's answers made up. Windows is in tests/imitations."""

import ctypes
import struct
from types import SimpleNamespace

import pytest

from torchstow.lab import resident
from torchstow.storage import system

pytestmark = pytest.mark.linux


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": 1000, "job/memory.current": 900, "job/step/memory.max": "max"}),
        ("0::/", {"memory.max": 1000, "memory.current": 900}),
        ("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 1000, "memory/memory.usage_in_bytes": 900}),
    ],
)
def test_a_cgroups_limit_counts_and_its_cache_is_free(tmp_path, monkeypatch, line, files):
    from torchstow.storage import posix

    def write(path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")

    write(tmp_path / "proc/self/cgroup", f"3:cpuset:/\n{line}")
    for name, value in files.items():
        write(file := tmp_path / "sys/fs/cgroup" / name, value)
        counts = "anon 850\nactive_file 20\ninactive_file 30\ntotal_active_file 10\ntotal_inactive_file 40"
        write(file.with_name("memory.stat"), counts)
    monkeypatch.setattr(posix._cgroup_room, "__defaults__", (tmp_path,))
    assert system.available_memory() == 150


def test_macos_syncs_through_the_drives_cache_and_swaps_folders(tmp_path, monkeypatch):
    from torchstow.storage import posix

    calls = []
    monkeypatch.setattr(posix, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(posix, "fcntl", SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda _, c: calls.append(c)))
    monkeypatch.setattr(posix, "_libc", SimpleNamespace(renamex_np=lambda *args: calls.append(args) or 0))
    system.sync(tmp_path)
    assert system.swap(tmp_path / "a", tmp_path / "b")
    assert calls == [51, (bytes(tmp_path / "a"), bytes(tmp_path / "b"), 2)]


def test_macos_gives_internal_and_external_memory(monkeypatch):
    def task_info(task, flavor, info, count):
        assert (task, flavor, 4 * count._obj.value) == (259, 22, ctypes.sizeof(info))
        # virtual size, regions, page size, and then resident, device, internal and external with their peaks
        struct.pack_into("QiiQQQQQQQQ", info, 0, 1, 2, 3, 4, 5, 6, 7, 800, 9, 30, 11)
        return 0

    with monkeypatch.context() as patch:
        patch.setattr(resident, "sys", SimpleNamespace(platform="darwin"))
        patch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(task_info=task_info))
        patch.setattr(ctypes, "c_uint", type("c_uint", (ctypes.c_uint,), {"in_dll": lambda *args: 259}))
        with resident.gauge() as read:
            assert read() == (800, 30, 830)
