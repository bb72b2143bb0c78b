"""The program's start. Ctrl-C or SIGTERM ends it quietly and tidily, even while it loads."""

import atexit
import signal
import sys
import threading
from types import FrameType


class _Terminated(BaseException):
    """Raised like KeyboardInterrupt, so that drafts and temporary folders are deleted."""

    def __init__(self, number: int):
        self.number = number


def main() -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)  # Windows has no SIGHUP
        if number and signal.getsignal(number) in (signal.default_int_handler, signal.SIG_DFL):
            signal.signal(number, _interrupt)  # a signal that was ignored stays ignored
    sys.unraisablehook = _keep_interrupt
    received: list[int] = []
    atexit.register(_die_of, received)  # the first to be registered runs last
    try:
        from diki import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except _Terminated as stop:
        received.append(stop.number)
        sys.exit(128 + stop.number)


def _die_of(received: list[int]) -> None:
    """End the process by the signal that it received, as the signal's sender expects."""
    for number in received:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Raise for a signal, but after any import, which might alter or lose the error, or abort."""
    while frame and frame.f_globals.get("__name__") != "importlib._bootstrap":
        frame = frame.f_back
    if frame is None:
        raise KeyboardInterrupt if number == signal.SIGINT else _Terminated(number)
    _interrupt_later(number)


def _keep_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Send again an interrupt that hit a finaliser or callback, where Python only prints it."""
    if lost.exc_type is KeyboardInterrupt:
        _interrupt_later(signal.SIGINT)
    elif isinstance(lost.exc_value, _Terminated):
        _interrupt_later(lost.exc_value.number)
    else:
        sys.__unraisablehook__(lost)


def _interrupt_later(number: int) -> None:
    threading.Timer(0.02, signal.raise_signal, [number]).start()


if __name__ == "__main__":
    main()
