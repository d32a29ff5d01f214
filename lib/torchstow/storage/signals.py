"""Keep Ctrl-C and signal handlers out of a step that must not stop half way."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

# Those with which a user or a job scheduler stops a job, or asks it to save. Windows has only a few of them.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_STOPPING = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def signals_deferred(*, interruptible: bool = False) -> Iterator[None]:
    """Run the Python handlers of the signals that arrive during the block when it has ended.

    Python runs a handler in the main thread, between any two instructions. One that saves would find the
    block's work half done. A signal without a handler still ends the process at once.

    With ``interruptible``, Ctrl-C raises KeyboardInterrupt as usual, unless the program has its own handler.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: handler for number in _STOPPING if callable(handler := signal.getsignal(number))}
    if interruptible and handlers.get(signal.SIGINT) is signal.default_int_handler:
        del handlers[signal.SIGINT]
    arrived: dict[int, FrameType | None] = {}
    deferring = True

    def defer(number: int, frame: FrameType | None) -> None:
        if deferring:
            arrived[number] = frame
        else:  # another handler raised before this one could be put back
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        deferring = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        with ExitStack() as calls:  # each runs, even if the one before it raises
            for number, frame in reversed(arrived.items()):
                calls.callback(handlers[number], number, frame)
