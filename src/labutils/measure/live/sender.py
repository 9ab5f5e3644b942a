"""Sends live prompts through a process of their own. So a slow server freezes nothing, and can be cancelled."""

import atexit
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import msgspec

from labutils.measure.live.messages import Answer, Failure, Progress, Question

Message = Progress | Answer | Failure

STOP_TIMEOUT_S = 3
CANCELLED = "Cancelled. A server may finish reading that prompt before it takes the next, which will start cold."


class LiveSender:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._sending = threading.Lock()
        self._cancelled = False
        atexit.register(self.close)

    def send(self, question: Question, hear: Callable[[Message], None]) -> bool:
        """Begin to send, and call `hear` from another thread. Return False if a prompt is still under way."""
        if not self._sending.acquire(blocking=False):
            return False
        self._cancelled = False
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "labutils.measure.live.session"],
                stdin=subprocess.PIPE,  # it ends when this closes, which our own end brings about
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # an interrupt of the kernel is not meant for it
            )
        hear(Progress("Sending ..."))
        threading.Thread(target=self._converse, args=[self._process, question, hear], daemon=True).start()
        return True

    def cancel(self) -> None:
        """End the process, and with it the request. Ollama 0.24 still reads that prompt to its end."""
        if self._process and self._sending.locked() and not self._cancelled:
            self._cancelled = True
            threading.Thread(target=_stop, args=[self._process], daemon=True).start()

    def close(self) -> None:
        if self._process:
            _stop(self._process)

    def _converse(self, process: subprocess.Popen[bytes], question: Question, hear: Callable[[Message], None]) -> None:
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(question) + b"\n")
            process.stdin.flush()
        last: Message | None = None
        for line in process.stdout:
            message = msgspec.json.decode(line, type=Message)
            if not isinstance(message, Progress):
                last = message
                break
            hear(message)
        if last is None or self._cancelled:
            process.wait()
            last = Failure(CANCELLED if self._cancelled else "Sending failed unexpectedly. Press Send to start again.")
        self._sending.release()
        hear(last)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
