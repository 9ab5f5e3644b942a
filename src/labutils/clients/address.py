"""Where a server is, and what may be sent to it."""

import ipaddress
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from labutils.common.errors import LabError

OLLAMA_PORT = 11434
CREDENTIAL = re.compile(r"auth|key|token|secret|cookie", re.IGNORECASE)
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):[ \t]*([ -~]*)", re.ASCII)


def parse_host(text: str) -> str:
    """Return the URL that Ollama itself would connect to, given this value of OLLAMA_HOST."""
    text = text.strip().strip("\"'").strip()
    scheme, separator, rest = text.partition("://")
    scheme, port = scheme.lower(), OLLAMA_PORT
    if not separator:
        scheme, rest = ("https", "ollama.com:443") if text == "ollama.com" else ("http", text)
    elif scheme in ("http", "https"):
        port = 80 if scheme == "http" else 443
    else:
        raise LabError(f"A server's address starts with http:// or https://, not {scheme}://.")
    if re.search(r"[@?#\s]", rest):
        raise LabError("A server's address cannot hold spaces, a query or a password. Name a key with --api-key-env.")
    host, _, path = rest.partition("/")
    if split := re.fullmatch(r"(\[.*\]|[^:]*):([^:\]]*)", host):
        host = split[1]
        port = _port(split[2]) if split[2] else port
    host = host.strip("[]") or "127.0.0.1"
    if address := _ip(host):
        loopback = "127.0.0.1" if address.version == 4 else "::1"
        host = loopback if address.is_unspecified else str(address)
    url = f"{scheme}://[{host}]" if ":" in host else f"{scheme}://{host}"
    if ":" in host and not address:
        raise LabError(f"{text!r} is not a server's address. Write it as HOST:PORT.")
    return f"{url}:{port}/{path}".rstrip("/")


def _port(text: str) -> int:
    """Return the port. Ollama itself ignores a bad one, and would then reach another server than the one meant."""
    if not (re.fullmatch(r"\+?[0-9]{1,10}", text) and 1 <= int(text) <= 65535):
        raise LabError("The port in a server's address must be a number from 1 to 65535. Check what follows the colon.")
    return int(text)


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


@dataclass(frozen=True)
class Address:
    """Never stored: an address names a machine, and headers hold secrets."""

    url: str
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.has_credential and not (self.is_loopback or self.url.startswith("https://")):
            raise LabError(f"A key is only sent over HTTPS or loopback, and {self.url} is neither.")

    @classmethod
    def parse(cls, host: str, api_key_env: str | None = None, headers: Iterable[str] = ()) -> "Address":
        lines = list(headers)
        if api_key_env:
            # Not quoted back: the usual slip is to give the key itself.
            if not (key := os.environ.get(api_key_env, "").strip()):
                raise LabError("--api-key-env takes the name of an environment variable, and that one is empty.")
            lines.append(f"Authorization: Bearer {key}")
        parsed = {}
        for line in lines:
            if not (header := _HEADER.fullmatch(line.strip())):
                raise LabError("Write a header as 'Name: value'. Headers and keys are one line of ASCII.")
            parsed[header[1]] = header[2]
        return cls(parse_host(host), parsed)

    @property
    def hostname(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def is_loopback(self) -> bool:
        address = _ip(self.hostname)
        return address.is_loopback if address else self.hostname == "localhost"

    @property
    def has_credential(self) -> bool:
        return any(CREDENTIAL.search(name) for name in self.headers)

    def redact(self, text: str) -> str:
        """Hide our keys in a server's message. Servers quote a bad key back, whole or with stars in the middle."""
        for value in self.headers.values():
            if len(secret := value.removeprefix("Bearer ")) >= 4:
                text = text.replace(secret, "[hidden]")
        return re.sub(r"[\w-]*\*{3,}[\w-]*", "[hidden]", text)
