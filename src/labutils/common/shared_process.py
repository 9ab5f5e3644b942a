"""One server process for several programs, which ends when the last of them does, however that one ends.

Each user holds a shared lock on one file, and the system drops a lock when its holder dies. A small keeper process runs
the server, and waits for the exclusive lock on that file.
"""

import fcntl
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from labutils.common.processes import free_port, tied_process

STOP_TIMEOUT_S = 5

Launch = Callable[[int], tuple[list[str], dict[str, str]]]  # from a port to the command and its environment


@dataclass
class SharedProcess:
    folder: Path

    @property
    def log(self) -> Path:
        return self.folder / "server.log"

    @contextmanager
    def in_use(self, launch: Launch) -> Iterator[int]:
        """Yield the server's port, starting it if nobody else has."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            with self._locked("users", fcntl.LOCK_SH):  # this waits while a keeper is stopping its server
                with self._locked("starting", fcntl.LOCK_EX):
                    if not self.is_running():
                        self._start_keeper(launch)
                    port = int((self.folder / "port").read_text())
                yield port
        finally:
            self._wait_if_last()

    def is_running(self) -> bool:
        return not self._can_lock("keeper", fcntl.LOCK_SH)

    def _start_keeper(self, launch: Launch) -> None:
        port = free_port()
        (self.folder / "port").write_text(str(port))
        command, env = launch(port)
        keeper = [sys.executable, "-P", "-m", __name__, str(self.folder), *command]
        with self._locked("keeper", fcntl.LOCK_EX) as lock:  # the keeper inherits it, and holds it for life
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", *keeper],  # it must not be our child, as it may outlive us
                env=env,
                pass_fds=[lock.fileno()],
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                check=True,
            )

    def _wait_if_last(self) -> None:
        """Return once the server's memory is free, unless others still use it."""
        deadline = time.monotonic() + STOP_TIMEOUT_S
        while self.is_running() and time.monotonic() < deadline:
            is_stopping = not self._can_lock("users", fcntl.LOCK_SH)
            if not is_stopping and not self._can_lock("users", fcntl.LOCK_EX):
                return
            time.sleep(0.02)

    def keep(self, command: list[str]) -> None:
        """Run the server until it has no user, or ends by itself."""
        over = threading.Event()

        def set_after(wait: Callable[[], object]) -> None:
            wait()
            over.set()

        users = os.open(self.folder / "users.lock", os.O_RDWR)  # never closed: the lock must last until we exit
        with tied_process(command, dict(os.environ), self.log) as server:
            for wait in (server.wait, lambda: fcntl.flock(users, fcntl.LOCK_EX)):
                threading.Thread(target=set_after, args=[wait], daemon=True).start()
            over.wait()

    @contextmanager
    def _locked(self, name: str, how: int) -> Iterator[TextIO]:
        with (self.folder / f"{name}.lock").open("a") as file:
            fcntl.flock(file, how)
            yield file

    def _can_lock(self, name: str, how: int) -> bool:
        try:
            with self._locked(name, how | fcntl.LOCK_NB):
                return True
        except BlockingIOError:
            return False


if __name__ == "__main__":
    SharedProcess(Path(sys.argv[1])).keep(sys.argv[2:])
