"""Keeps credentials out of a recording."""

import re
from collections.abc import Iterable

from labutils.clients.address import CREDENTIAL

HIDDEN = b"[hidden]"
SHORTEST_SECRET = 16  # a placeholder such as "ollama" is also a word of the prompt
_KEY_KINDS = [f"{kind}{gap}key" for kind in ("api", "access", "private", "secret") for gap in ("", "[_-]")]
_ENDINGS = [*_KEY_KINDS, "authorization", "credential", "credentials", "cookie", "password", "secret", "token"]
# A JSON key with such an ending and a text value. Within a prompt's text, quotes are escaped and do not match.
# The pattern begins at the key's closing quote, since a fixed first byte makes it 50 times as quick.
_KEY_IN_BODY = re.compile(
    rb'"(?=\s*:\s*")(?i:%s)\s*:\s*"((?:[^"\\]|\\.)+)"' % "|".join(f'(?<={end}")' for end in _ENDINGS).encode()
)

_KEY_IN_URL = re.compile(rb'url"\s*:\s*"https?:[^"]*')
_QUERY_KEY = re.compile(rb"(?i)([?&][\w-]*(?:auth|key|token|secret)[\w-]*=)[^&\\]+")


class Secrets:
    """Every credential seen so far is also taken out of later prompts, since an agent can read its own .env file."""

    def __init__(self) -> None:
        self._known: set[bytes] = set()

    def note(self, headers_and_query: Iterable[tuple[str, str]]) -> None:
        for name, value in headers_and_query:
            if CREDENTIAL.search(name):
                self._note(value.encode(errors="replace"))

    def hidden_in(self, body: bytes) -> bytes:
        body = _KEY_IN_BODY.sub(self._without_value, body)
        body = _KEY_IN_URL.sub(lambda found: _QUERY_KEY.sub(rb"\1" + HIDDEN, found[0]), body)
        for secret in sorted(self._known, key=len, reverse=True):
            body = body.replace(secret, HIDDEN)
        return body

    def _without_value(self, found: re.Match[bytes]) -> bytes:
        self._note(found[1])
        return found.string[found.start() : found.start(1)] + HIDDEN + b'"'

    def _note(self, value: bytes) -> None:
        # As in "Bearer KEY", or a cookie's "theme=dark; session=KEY".
        for piece in re.split(rb"[;,\s]+", value):
            for secret in (piece, piece.partition(b"=")[2].strip(b'"')):
                if len(secret) >= SHORTEST_SECRET and not re.search(rb'["\\]', secret):
                    self._known.add(secret)
