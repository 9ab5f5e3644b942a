"""Virtual time: real time plus an offset that every process of the simulated Mac shares."""

import fcntl
import mmap
import time
from contextlib import contextmanager

OFFSET, GPU_SECONDS, READINGS = range(3)
FILE_BYTES = 3 * 8
REAL_SLEEP_S = 0.001
READING_TIMEOUT_S = 0.1


class Clock:
    def __init__(self, path):
        self._path = path
        with path.open("r+b") as file:
            self._shared = memoryview(mmap.mmap(file.fileno(), FILE_BYTES)).cast("d")

    @contextmanager
    def _locked(self):
        with self._path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def now(self):
        """For the simulation's own use. Callers of the server use `read`."""
        return time.time() + self._shared[OFFSET]

    def read(self, real_clock=time.time):
        """Return the virtual form of a real clock, and let the server know that a caller has looked."""
        seconds = real_clock() + self._shared[OFFSET]
        self._shared[READINGS] += 1
        return seconds

    def sleep(self, seconds):
        # A little of it is real, so that a loop that polls gives the other process time to act.
        end = self.now() + seconds
        time.sleep(min(seconds, REAL_SLEEP_S))
        self.advance_to(end)

    def advance_to(self, moment, gpu_seconds=0):
        with self._locked():
            self._shared[OFFSET] += max(0, moment - self.now())
            self._shared[GPU_SECONDS] += gpu_seconds

    @property
    def gpu_seconds(self):
        """How long all servers have worked so far."""
        return self._shared[GPU_SECONDS]

    @property
    def readings(self):
        return self._shared[READINGS]

    def wait_for_reading(self, readings_before):
        """Give a caller time to note when a token arrived, before the clock jumps again."""
        deadline = time.monotonic() + READING_TIMEOUT_S
        time.sleep(REAL_SLEEP_S)
        while self.readings == readings_before and time.monotonic() < deadline:
            time.sleep(REAL_SLEEP_S)
