"""Keeps credentials out of a recording."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from labutils.clients.address import CREDENTIAL
from labutils.traffic.record.json_files import decode
from labutils.traffic.record.request_settings import shallow

HIDDEN = "[hidden]"
SHORTEST_SECRET = 16  # a placeholder such as "ollama" is also a word of the prompt

# A field is a part of the prompt, a schema, or else a setting. Gateways invent settings, so their rule is wide.
_PROMPT_FIELDS = {"messages", "input", "prompt", "system", "instructions", "context", "chat_template_kwargs"}
_NOT_SECRET = {"prompt_cache_key", "parameters", "input_schema", "schema", "format", "description"}
_SECRET_SETTING = re.compile(rf"{CREDENTIAL.pattern}|pass|pwd|credential|signature|bearer|jwt|salt", re.IGNORECASE)
_URL = re.compile(r"[a-z][a-z\d+]*://\S+", re.IGNORECASE)
_SECRET_IN_URL = re.compile(r"(?<=://)[^/@]+(?=@)|(?<==)[^&#]+")  # a login, or a query's value

# In a prompt, such as a tool call's arguments, "key" alone is an ordinary word. Quotes within its text are escaped
# and do not match. The pattern begins at the name's closing quote, since a fixed first byte makes it 50 times as quick.
_KEY_KINDS = [f"{kind}{gap}key" for kind in ("api", "access", "private", "secret") for gap in ("", "[_-]")]
_ENDINGS = [*_KEY_KINDS, "authorization", "credential", "credentials", "cookie", "password", "secret", "token"]
_SECRET_ARGUMENT = re.compile(
    rb'("(?=\s*:\s*")(?i:%s)\s*:\s*")(?!\[hidden)(?:[^"\\]|\\.)+'
    % "|".join(f'(?<={end}")' for end in _ENDINGS).encode()
)
_URL_IN_PROMPT = re.compile(rb'url"\s*:\s*"https?:[^"]*')  # of a picture or a file
_KEY_IN_QUERY = re.compile(rb"(?i)([?&][\w-]*(?:auth|key|token|secret|sig|credential)[\w-]*=)[^&\\]+")


class Secrets:
    """Every credential seen so far is also taken out of later prompts, since an agent can read its own .env file."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def note(self, headers_and_query: Iterable[tuple[str, str]]) -> None:
        for name, value in headers_and_query:
            if CREDENTIAL.search(name) and "idempotency" not in name.lower():
                self._note(value.encode(errors="replace").decode())

    def hidden_in(self, body: bytes) -> bytes:
        fields = decode(body, dict[str, msgspec.Raw])
        settings = {
            name: shallow(decode(bytes(raw), object)) for name, raw in fields.items() if name not in _PROMPT_FIELDS
        }
        changed = {name: value for name, value in self._cleaned(settings).items() if value != settings[name]}
        if changed:
            body = msgspec.json.encode(fields | changed)
        # These are not noted. The model took them from its prompt, whose earlier copy would then seem to have changed.
        body = _SECRET_ARGUMENT.sub(rb"\1" + HIDDEN.encode(), body)
        body = _URL_IN_PROMPT.sub(lambda url: _KEY_IN_QUERY.sub(rb"\1" + HIDDEN.encode(), url[0]), body)
        for secret in sorted(self._known, key=len, reverse=True):
            body = body.replace(secret.encode(), _mark_for(secret).encode())
        return body

    def _cleaned(self, value: Any, is_secret: bool = False) -> Any:
        """Return a setting without its credentials. All text under a credential's name is one, however deep it lies."""
        if isinstance(value, dict):
            return {name: self._cleaned_field(name, inner, is_secret) for name, inner in value.items()}
        if isinstance(value, list):
            return [self._cleaned(inner, is_secret) for inner in value]
        if not (isinstance(value, str) and value):
            return value
        if is_secret:
            self._note(value)
            return _mark_for(value)
        return _SECRET_IN_URL.sub(HIDDEN, value) if _URL.fullmatch(value) else value

    def _cleaned_field(self, name: str, value: Any, is_secret: bool) -> Any:
        if name in _NOT_SECRET and not is_secret:
            return value
        cleaned = self._cleaned(value, is_secret or bool(_SECRET_SETTING.search(name)))
        if name.lower().endswith("headers") and isinstance(value, dict):  # for another service, under any name
            return dict.fromkeys(value, HIDDEN)
        return cleaned

    def _note(self, value: str) -> None:
        # As in "Bearer KEY", or a cookie's "theme=dark; session=KEY".
        for piece in re.split(r"[;,\s]+", value):
            for secret in (piece, piece.partition("=")[2].strip('"')):
                if len(secret) >= SHORTEST_SECRET and not re.search(r'["\\]', secret):
                    self._known.add(secret)


def _mark_for(secret: str) -> str:
    """Return what stands in its place. A long one keeps four digits of its hash, so that a change in it still shows."""
    if len(secret) < SHORTEST_SECRET:
        return HIDDEN
    return f"[hidden {hashlib.sha256(secret.encode()).hexdigest()[:4]}]"
