"""Progress on the console and in a notebook, drawn by tqdm."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

LOG_EVERY_S = 20

# tqdm's own lock is one between processes, for which macOS starts a helper that complains when we are killed.
tqdm.set_lock(threading.RLock())


def format_duration(seconds: float) -> str:
    return f"{max(1, round(seconds))} s" if seconds < 90 else f"{seconds / 60:.1f} min"


def progress_bar(**options: Any) -> tqdm:
    """Return a bar that is cleared at the end."""
    return tqdm(leave=False, dynamic_ncols=True, **options)


@contextmanager
def status_line(text: Callable[[], str], in_place: bool) -> Iterator[None]:
    """Redraw `text()` every second or, where the output is a log, print it now and then.

    A thread does this, because a server is silent for the whole of a long prefill.
    """
    stop = threading.Event()

    def redraw() -> None:
        with progress_bar(bar_format="{desc}", file=sys.stdout, delay=0.5, miniters=0) as line:
            while not stop.wait(1):
                line.set_description_str(text(), refresh=False)
                line.update(0)

    def log() -> None:
        while not stop.wait(LOG_EVERY_S):
            print(text(), flush=True)

    thread = threading.Thread(target=redraw if in_place else log, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
