"""Hear a request to stop, and act on it, while the main thread is inside a kernel or a collective."""

import contextlib
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Self

from shardtune.errors import RunError, UserError
from shardtune.launch.worker import abort

STOP_SIGNALS = (signal.SIGINT, signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP)
# How long a single process's main thread gets to leave its kernel and unwind.
UNWIND_SECONDS = 2
# One Ctrl-C may arrive twice, from the terminal and from a launcher that passes it on.
ECHO_SECONDS = 0.3

RESUMES = "The same command resumes from the newest checkpoint."
AT_ONCE = f"stopped at once by a second Ctrl-C. {RESUMES}"


def signals_to_stop() -> list[int]:
    """Return the signals that save the run and end it. Under `nohup`, which ignores SIGHUP, that is not one."""
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (is_nohup and number == signal.SIGHUP)]


class Stopped(RunError):
    """A run that a signal ended. Its exit status is the shell's for that signal."""

    def __init__(self, message: str, number: int = signal.SIGTERM) -> None:
        super().__init__(message)
        self.exit_status = 128 + number


class StopRequests:
    """The first signal to stop, and whether a Ctrl-C has followed it."""

    def __init__(self) -> None:
        self.first = 0
        self.is_insistent = False
        self._first_at = 0.0

    def add(self, number: int) -> None:
        """Note that the signal of this number has arrived."""
        if not self.first:
            self.first, self._first_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._first_at > ECHO_SECONDS:
            self.is_insistent = True


class Signals:
    """Calls `on_signal` for each signal to stop, from a thread of its own.

    Python runs handlers only between the main thread's bytecodes, but writes to its wake-up socket at once.
    """

    def __init__(self, on_signal: Callable[[StopRequests], None]) -> None:
        self.requests = StopRequests()
        self._on_signal = on_signal
        self._interrupt = self._is_ending = False
        self._left = threading.Event()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            reader, writer = socket.socketpair()
            undo.enter_context(writer).setblocking(False)
            if threading.current_thread() is threading.main_thread():
                undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False))
                for number in signals_to_stop():
                    undo.callback(signal.signal, number, signal.signal(number, self._handle) or signal.SIG_DFL)
            threading.Thread(target=self._listen, args=[reader], name="shardtune-signals", daemon=True).start()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._left.set()
        self._undo.close()

    def _listen(self, reader: socket.socket) -> None:
        with reader:
            while received := reader.recv(1):
                if received[0] in STOP_SIGNALS and not self._is_ending:
                    self.requests.add(received[0])
                    self._on_signal(self.requests)

    def end_run(self, error: UserError, alone: bool) -> None:
        """From another thread, end the process with `error`.

        A single rank may be the user's own script or notebook, so its main thread is first given a KeyboardInterrupt.
        Several ranks could not unwind from the same collective.
        """
        if alone:
            self._interrupt = self._is_ending = True
            signal.pthread_kill(threading.main_thread().ident or 0, self.requests.first or signal.SIGTERM)
            if hasattr(sys, "ps1") or self._left.wait(UNWIND_SECONDS):
                return
        abort(error)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        """Interrupt the main thread if `end_run` asked for that. Other signals are left to the listening thread."""
        if self._interrupt:
            self._interrupt = False
            raise KeyboardInterrupt
