"""Takes what names a person or a machine out of text that goes into a run folder."""

import getpass
import re
import socket
from contextlib import suppress
from pathlib import Path

HIDDEN_NAME = "[name]"
HIDDEN_FOLDERS = ".../"


def scrub_paths(text: str) -> str:
    home = str(Path.home())
    return re.sub(rf"{re.escape(home)}(?![\w.-])", "~", text) if len(home) > 1 else text


def scrub(text: str, *hosts: str) -> str:
    """Hide addresses, folders and names in text from outside, such as a server's error. Do not use it on prose."""
    text = re.sub(r"https?://[^\s'\"]*[^\s'\".,]", "[address]", text)
    text = re.sub(r"(?<![\w.:-])~?/(?:[^/\n'\"]+/)+(?=[^/\s])", HIDDEN_FOLDERS, scrub_paths(text))
    names = [*hosts, socket.gethostname(), socket.gethostname().partition(".")[0]]
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.append(getpass.getuser())
    for name in names:
        if len(name) > 2:
            text = re.sub(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", HIDDEN_NAME, text, flags=re.IGNORECASE)
    return text
