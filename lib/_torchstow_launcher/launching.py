"""Import the command line, and run it."""

import signal


def main() -> int:
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # nothing is open yet, so just stop
    from torchstow import cli

    signal.signal(signal.SIGINT, handler)
    return cli.main()
