import os
import signal

import pytest
import torch

from torchstow import lab

pytestmark = pytest.mark.slow
MB = 1_000_000


def about(megabytes):
    return pytest.approx(megabytes * MB, abs=4 * MB)


def test_what_is_returned_counts_and_what_is_freed_shows_in_the_peak():
    def work(count):
        torch.ones(2 * count, dtype=torch.uint8)
        return torch.ones(count, dtype=torch.uint8)

    usage = lab.probe(work, 40 * MB, report=len)
    assert (usage.anonymous, usage.file_backed, usage.peak) == (about(40), about(0), about(80))
    assert usage.result == 40 * MB


def test_steps_tell_mapped_pages_from_copied_ones(tmp_path):
    torch.save(torch.ones(10 * MB), tmp_path / "t.pt")

    def work():
        tensor = torch.load(tmp_path / "t.pt", mmap=True)
        yield "open"
        tensor.sum()
        yield "read"
        tensor.zero_()
        yield "written"

    steps = {label: (step.anonymous, step.file_backed) for label, step in lab.probe(work).steps.items()}
    assert steps == {
        "open": (about(0), about(0)),
        "read": (about(0), about(40)),
        "written": (about(40), about(0)),
    }


def test_setup_is_not_counted_and_probes_share_nothing():
    usage = lab.probe(lambda: None, setup=lambda: setattr(torch, "ballast", torch.ones(10 * MB)))
    assert usage.peak == about(0)
    assert lab.probe(lambda: hasattr(torch, "ballast"), report=bool).result is False


def test_the_probe_follows_the_callers_folder_and_environment(tmp_path, monkeypatch):
    lab.probe(print, "starts the server, and must not garble its answers")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLOUR", "blue")
    seen = lab.probe(lambda: (os.getcwd(), os.environ["COLOUR"]), report=tuple).result
    assert seen == (str(tmp_path), "blue")


def test_failures_are_reported_and_the_next_probe_works():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        lab.probe(lambda: 1 / 0)
    with pytest.raises(RuntimeError, match="status 7"):
        lab.probe(lambda: os._exit(7))
    assert lab.probe(lambda: 3, report=int).result == 3


@pytest.mark.posix
def test_a_signal_is_named():
    with pytest.raises(RuntimeError, match="killed by signal 9"):
        lab.probe(lambda: signal.raise_signal(signal.SIGKILL))
