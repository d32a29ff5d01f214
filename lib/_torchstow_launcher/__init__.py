"""The ``torchstow`` command's entry point.

It is outside the package because importing that loads torch, which takes seconds, and a Ctrl-C during
those would print a traceback.
"""

import signal


def main() -> int:
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # nothing is open yet, so just stop
    from torchstow import cli

    signal.signal(signal.SIGINT, handler)
    return cli.main()
