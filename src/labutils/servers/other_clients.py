"""Notices when another program uses the server. Its requests take our cache and our processor time.

A server's activity holds marks that change whenever a request ends: on Ollama each loaded model's expiry,
on llama-server each slot's task. A request of ours changes exactly one, at once, and nothing else does.
"""

import time

from labutils.clients.base import Activity, Client
from labutils.common.errors import OtherClient
from labutils.runs.server_facts import Reply

SETTLE_S = 0.03  # a server marks a request as ended within this, unless another one is still running
POLL_S = 0.05
UNLOADING_S = 0.3
LOAD_MARGIN_S = 0.15


class Lookout:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._last: Activity | None = None
        self._last_at = 0.0
        self._blind = False
        self._usual_load_s: float | None = None  # Ollama reports a little load time on every request

    def forget(self) -> None:
        """Call after using the server in a way that was not watched."""
        self._last = None

    def before_request(self) -> None:
        if self._blind or (self._last and time.monotonic() - self._last_at < SETTLE_S):
            return
        now = self._client.activity()
        if now is None:
            self._blind = True
        elif self._last and (now.working or now.changed_since(self._last)):
            self._noticed("sent requests between ours")
        self._remember(now)

    def after_request(self, reply: Reply | None) -> None:
        before = self._last
        if self._blind or before is None:
            return
        deadline = time.monotonic() + SETTLE_S
        while True:
            too_late = time.monotonic() > deadline
            now = self._client.activity()
            if now is None or not now.marks:  # as on an Ollama that keeps no model loaded
                self._remember(now)
                return
            if changed := not now.working and now.changed_since(before):
                break
            if too_late:
                self._noticed("had a request running beside ours")
                return
            time.sleep(0.002)
        self._remember(now)
        if len(changed) > 1:
            self._noticed("had a request running beside ours")
        if reply and reply.load_s:
            usual = self._usual_load_s = min(reply.load_s, self._usual_load_s or reply.load_s)
            if changed <= before.marks.keys() and reply.load_s > 4 * usual + LOAD_MARGIN_S:
                self._noticed("made it load the model again")

    def listen(self, seconds: float) -> None:
        """Send nothing for a while, and see whether the server stays idle."""
        if not self._blind and self._last:
            time.sleep(max(seconds, SETTLE_S))
            self.before_request()

    def _remember(self, activity: Activity | None) -> None:
        self._last, self._last_at = activity, time.monotonic()

    def _noticed(self, what: str) -> None:
        time.sleep(UNLOADING_S)
        now = self._client.activity()
        if now and not now.marks:  # with OLLAMA_KEEP_ALIVE=0, the server itself unloads after every request
            self.forget()
            return
        raise OtherClient.seen(f"it {what}")


def wait_until_idle(client: Client, quiet_s: float, deadline: float) -> bool:
    """Wait until the server has ended no request for `quiet_s`. Return False if `deadline` comes first."""
    last, quiet_since = client.activity(), time.monotonic()
    while time.monotonic() - quiet_since < quiet_s:
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_S)
        now = client.activity()
        if now and last and (now.working or now.changed_since(last)):
            quiet_since = time.monotonic()
        last = now
    return True
