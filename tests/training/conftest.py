import signal

import pytest


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A shell's background job starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
