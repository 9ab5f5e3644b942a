"""Repeats an attempt that was spoiled. Always the whole of it: one retried request may find the cache warm."""

import sys
import time
from collections.abc import Callable
from typing import TypeVar

from labutils.clients.base import Client
from labutils.common.errors import Busy, OtherClient, Spoiled
from labutils.servers.other_clients import wait_until_idle

ATTEMPTS = 3
ATTEMPTS_WHEN_BUSY = 6  # with pauses of over a minute in all, the window of most rate limits
ATTEMPTS_BESIDE_A_CLIENT = 5
LONGEST_BACKOFF_S = 120
PATIENCE_S = 60  # for another client to stop
QUIET_S = 2  # an agent pauses between requests while it runs a tool

T = TypeVar("T")


def with_retries(attempt: Callable[[], T]) -> T:
    tried = 0
    while True:
        try:
            return attempt()
        except Spoiled as spoiled:
            tried += 1
            if tried >= (ATTEMPTS_WHEN_BUSY if isinstance(spoiled, Busy) else ATTEMPTS):
                raise
            if isinstance(spoiled, Busy):
                time.sleep(min(LONGEST_BACKOFF_S, 2**tried if spoiled.wait_s is None else spoiled.wait_s))


def until_alone(client: Client, attempt: Callable[[], T], patience_s: float | None = None) -> T:
    """Repeat an attempt that another client spoiled, each time once the server is idle."""
    patience_s = PATIENCE_S if patience_s is None else patience_s
    tried = 0
    while True:
        try:
            return with_retries(attempt)
        except OtherClient:
            tried += 1
            if tried == 1:
                print("Another program is using the server. Waiting for it to stop ...", file=sys.stderr, flush=True)
            began = time.monotonic()
            if tried == ATTEMPTS_BESIDE_A_CLIENT or not wait_until_idle(client, QUIET_S, began + patience_s):
                raise
            patience_s -= time.monotonic() - began - QUIET_S
