"""One line of progress, kept moving by a thread because a server is silent during a prefill."""

import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_EVERY_S = 20


def duration(seconds: float) -> str:
    return f"{max(1, round(seconds))} s" if seconds < 90 else f"{seconds / 60:.1f} min"


@contextmanager
def ticking(line: Callable[[], str], in_place: bool) -> Iterator[None]:
    """Redraw `line()` every second, or where the output is a log, print it now and then."""
    stop = threading.Event()
    stream = sys.stdout
    width = shutil.get_terminal_size((120, 24)).columns - 1

    def tick() -> None:
        drawn = False
        while not stop.wait(1 if in_place else LOG_EVERY_S):
            stream.write(f"\r{line()[:width]:<{width}}" if in_place else f"{line()}\n")
            stream.flush()
            drawn = True
        if drawn and in_place:
            stream.write(f"\r{'':<{width}}\r")

    thread = threading.Thread(target=tick, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
