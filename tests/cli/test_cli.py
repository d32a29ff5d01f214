import errno
import io
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchstow as stow
from sample_trees import tied_model
from torchstow import cli, progress
from torchstow.formats.sink import Sink


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.save({"model": tied_model().state_dict(), "epoch": 3}, "a.pt")
    torch.save(torch.ones(2), "old.pt", _use_new_zipfile_serialization=False)
    (tmp_path / "cut.pt").write_bytes((tmp_path / "a.pt").read_bytes()[:500])
    (tmp_path / "page.pt").write_text("<html>")

    def call(line):
        try:
            code = cli.main(line.split())
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return call


@pytest.mark.parametrize(
    ("line", "code", "says"),
    [
        ("inspect a.pt", 0, "shares model.0.weight"),
        ("verify a.pt", 0, "good"),
        ("diff a.pt a.pt", 0, "no differences"),
        ("convert --help", 0, "exit codes"),
        ("diff a.pt old.pt", 1, "only in the first"),
        ("", 2, "COMMAND"),
        ("convert a.pt b.pt --dtype int4", 2, "use --bits"),
        ("convert a.pt b.pt --bits 9", 2, "1 to 8 bits, not 9"),
        ("convert a.pt b.pt --zero-point", 2, "need --bits"),
        ("convert a.pt b.pt --bits 4 --layer nope=8", 2, "matches no weight"),
        ("convert a.pt b.pt --max-shard-size 1,5GB", 2, "not a size"),
        ("diff a.pt a.pt --atol -1", 2, "zero or more"),
        ("verify a.pt cut.pt old.pt", 3, "truncated"),
        ("verify a.pt old.pt", 4, "unverifiable"),
        ("inspect page.pt", 5, "web page"),
        ("convert a.pt b.pt --key nope", 5, "'model', 'epoch'"),
        ("inspect nope.pt", 6, "nope.pt: No such checkpoint"),
        ("convert a.pt nope/b.pt", 6, "No such folder"),
    ],
)
def test_exit_codes(run, line, code, says):
    got, out, err = run(line)
    assert got == code
    assert says in out + err
    assert not os.path.exists("b.pt")


def test_json(run):
    def parsed(line):
        return json.loads(run(line + " --json")[1])

    assert parsed("inspect a.pt") == stow.inspect("a.pt").to_dict()
    assert [each["status"] for each in parsed("verify a.pt old.pt cut.pt")] == [
        "good",
        "unverifiable",
        "damaged",
    ]
    assert parsed("convert a.pt out --key model --dtype BF16 --max-shard-size 100B")["files"] == 3
    assert parsed("diff a.pt out --first-key model --ignore-dtype --rtol 0.01") == {
        "same": True,
        "differences": [],
    }
    assert parsed("inspect cut.pt")["exit_code"] == 3


def test_quantizing(run):
    assert run("convert a.pt b.pt --key model --bits 4 --group-size channel --zero-point --layer 0=8")[0] == 0
    config = stow.load("b.pt")["0.weight"].config
    assert (config.bits, config.group_size, config.zero_point) == (8, None, True)


def test_names_cannot_drive_the_terminal(run):
    torch.save({"\x1b]0;x\a[red]": torch.ones(1)}, "b.pt")
    for line in ("inspect b.pt", "diff a.pt b.pt", "convert b.pt c.pt --key nope"):
        text = "".join(run(line)[1:])
        assert "\x1b" not in text
        assert "\\x1b]0;x\\x07[red]" in text


@pytest.mark.parametrize("as_json", ["", " --json"])
def test_secrets_in_urls_are_never_printed(run, monkeypatch, as_json):
    url = "memory://me:hunter2@host"
    lines = [f"convert a.pt {url}/a.pt", f"inspect {url}/a.pt", f"verify {url}/a.pt {url}/none.pt"]
    lines += [f"diff {url}/a.pt {url}/none.pt", "inspect a.pt https://host/a.pt?token=hunter2"]
    said = [run(line + as_json) for line in lines]

    def fail(*args, **kwargs):
        raise LookupError("no answer from https://host/a.pt?token=hunter2")

    monkeypatch.setattr(stow, "inspect", fail)
    said.append(run("inspect a.pt" + as_json))
    assert [code for code, _, _ in said] == [0, 0, 6, 6, 2, 70]
    for _, out, err in said:
        assert "hunter2" not in out + err
        assert "***" in out + err
        if as_json and out:
            json.loads(out)


def test_wildcards_that_the_shell_left_are_expanded(run):
    assert [each["path"] for each in json.loads(run("verify [a]* ?.pt o*.pt --json")[1])] == [
        "[a]*",
        "a.pt",
        "old.pt",
    ]


def test_a_closed_pipe_as_windows_reports_it(run, monkeypatch):
    class Closed(io.FileIO):
        def write(self, text):
            raise OSError(errno.EINVAL, "Invalid argument")

    with Closed("out", "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        assert cli.main(["inspect", "a.pt"]) == 141


def test_in_a_thread_which_may_not_handle_signals(run):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(run, "verify a.pt").result()[0] == 0


def test_a_terminal_gets_a_progress_bar(run, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(progress, "_BAR_DELAY", 0)
    monkeypatch.setenv("TERM", "xterm")
    assert run("verify a.pt")[2] == ""
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert run("verify a.pt")[0] == 0
    assert "verifying" in terminal.getvalue()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_the_target_and_no_litter(run, monkeypatch, number):
    before = {name: os.stat(name) for name in os.listdir()}
    monkeypatch.setattr(Sink, "write_block", lambda *args: signal.raise_signal(number))
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored in a background job
    try:
        assert run("convert a.pt old.pt") == (130, "", "torchstow: interrupted\n")
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert {name: os.stat(name).st_ino for name in os.listdir()} == {
        name: s.st_ino for name, s in before.items()
    }


@pytest.mark.slow
@pytest.mark.posix
def test_ctrl_c_while_torch_is_imported():
    script = """
import signal, sys, _torchstow_launcher
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, args: event == "import" and args[0] == "torch" and signal.raise_signal(2))
_torchstow_launcher.main()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, b"")


@pytest.mark.slow
@pytest.mark.posix
def test_as_a_module_into_a_closed_pipe(run):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "torchstow", "inspect", "a.pt"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
