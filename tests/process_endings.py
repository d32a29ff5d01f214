"""Ways for a process to end with a background save under way. It prints each one's status and files."""

import atexit
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import torchstow as stow
from torchstow.formats.sink import Sink


def filled(value):
    return {"w": torch.full((9,), float(value))}


def in_the_first_write(action):
    write, actions = Sink.write_block, [action]

    def patched(*args):
        checksum = write(*args)  # so that the file's buffer holds bytes
        if actions:
            actions.pop()()
        return checksum

    Sink.write_block = patched


def press_ctrl_c(when):
    when()
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(0.5)


def ctrl_c_while_waiting():
    started = threading.Event()
    in_the_first_write(lambda: press_ctrl_c(lambda: (started.wait(), time.sleep(0.1))))
    stow.save_async(filled(1), "a.pt")
    try:
        started.set()
        stow.save_async(filled(7), "b.pt")
    finally:
        stow.save_async(filled(2), "b.pt")


def ctrl_c_during_the_exit():
    exiting = threading.Event()
    threading._register_atexit(exiting.set)
    in_the_first_write(lambda: press_ctrl_c(lambda: (exiting.wait(), time.sleep(0.3))))
    stow.save_async(filled(1), "a.pt")


def save_in_an_exit_handler():
    atexit.register(stow.save_async, filled(1), "a.pt")


def failure_unasked():
    stow.save_async(filled(1), "missing/a.pt")


def failure_of_a_run():
    in_the_first_write(lambda: 1 / 0)
    stow.Run(".").save(1, filled(1))


def failure_handled():
    stow.save_async(filled(1), "missing/a.pt").exception()


def failure_in_a_worker():
    (worker := multiprocessing.get_context("fork").Process(target=failure_unasked)).start()
    worker.join()
    sys.exit(worker.exitcode)


def fork_while_writing():
    writing, go_on = threading.Event(), threading.Event()
    in_the_first_write(lambda: (writing.set(), go_on.wait()))
    with stow.Run(".") as run:
        run.save(1, filled(1))
        writing.wait()
        future = stow.save_async(filled(2), "two.pt")
        if not (child := os.fork()):
            signal.alarm(100)
            future.exception()
            with pytest.raises(stow.CheckpointError, match="forked from"):
                run.save(2, filled(7))
            stow.save_async(filled(3), "zero.pt")
            sys.exit()  # through the `with`, the exit handlers and the garbage collector
        status = os.waitpid(child, 0)[1]
        go_on.set()
        assert status == 0
        with pytest.raises(stow.CheckpointError, match="in use"):
            stow.Run(".")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts without it
    gc.freeze()  # or each child takes a second to exit
    for ending in (
        *(ctrl_c_while_waiting, ctrl_c_during_the_exit, save_in_an_exit_handler),
        *(failure_unasked, failure_of_a_run, failure_handled, failure_in_a_worker, fork_while_writing),
    ):
        (folder := Path(ending.__name__)).mkdir()
        if not (child := os.fork()):
            os.chdir(folder)
            ending()
            break
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(folder, status, [stow.load(f)["w"][0].item() for f in sorted(folder.glob("*.pt"))], flush=True)
