"""Starts other programs so that they never outlive us."""

import os
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# `cat` returns when the pipe from our process closes, which even SIGKILL brings about.
_STOP_WITH_PARENT = (
    'exec 3<&0; (trap "" TERM; cat <&3; kill -TERM 0; sleep 1; kill -KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null'
)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def tied_process(command: list[str], env: dict[str, str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Start a process that ends, with all its children, when this block or this process does."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _STOP_WITH_PARENT, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=env,
            start_new_session=True,
        )
    try:
        with process:  # closes the pipe, then waits
            yield process
    finally:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)  # the watcher, and any child that outlived its parent


# On macOS, psutil also raises the last two: for other users' processes, and for memory on new releases.
PSUTIL_ERRORS = (psutil.Error, OSError, SystemError, RuntimeError)


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except PSUTIL_ERRORS as error:
        return not isinstance(error, psutil.NoSuchProcess)
