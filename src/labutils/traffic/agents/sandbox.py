"""A scratch folder and a network of loopback alone, checked from the inside."""

import fcntl
import shutil
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from labutils.common.errors import LabError
from labutils.common.processes import PSUTIL_ERRORS

# Later rules win. Names resolve through a socket and a Mach service of mDNSResponder: both are closed.
_MAC_PROFILE = """\
(version 1)
(allow default)
(deny network*)
(deny mach-lookup (global-name "com.apple.dnssd.service"))
(allow network-bind network-inbound (local ip "localhost:*"))
(allow network-outbound (remote ip "localhost:*"))
(allow network-bind network-inbound (local unix-socket (subpath (param "SCRATCH_HOME"))))
(allow network-outbound (remote unix-socket (subpath (param "SCRATCH_HOME"))))
"""
_READ_FROM_PARENTS = ("AGENTS.md", "CLAUDE.md", ".git", ".agents", ".claude")
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


class NotIsolated(LabError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"Not run, because it cannot be isolated here: {cause}")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield an empty folder in /tmp. TMPDIR may lie in the user's home, whose instruction files agents would read."""
    with tempfile.TemporaryDirectory(prefix="labutils-", dir="/tmp", ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        for found in (parent / entry for parent in scratch.parents for entry in _READ_FROM_PARENTS):
            if found.exists():
                raise NotIsolated(f"it would read {found}. Move that away.")
        (scratch / "home" / "tmp").mkdir(parents=True)
        try:
            yield scratch
        finally:
            _end_processes_of(scratch / "home")


def _end_processes_of(home: Path) -> None:
    """End what the agent left running. A daemon leaves its process group, but keeps the home that only it has."""
    for process in psutil.process_iter():
        with suppress(*PSUTIL_ERRORS):
            if process.environ().get("HOME") == str(home):
                process.kill()


def wrapper(scratch: Path) -> list[str]:
    """Return what to put before a command to run it in the sandbox."""
    if sys.platform == "darwin":
        program, options = "sandbox-exec", ["-D", f"SCRATCH_HOME={scratch / 'home'}", "-p", _MAC_PROFILE]
    else:
        program, options = "unshare", ["--map-root-user", "--net"]
    if not (found := shutil.which(program)):
        raise NotIsolated(f"{program} is missing.")
    return [found, *options]


def verify(scratch: Path) -> None:
    """Call inside the sandbox, before any agent starts. It sends nothing anywhere."""
    if sys.platform == "darwin":
        # The interfaces stay visible there, so try something harmless that the network rule forbids.
        with socket.socket(socket.AF_UNIX) as probe, suppress(PermissionError):
            probe.bind(str(scratch / "probe"))
            raise NotIsolated("sandbox-exec did not restrict the network.")
    else:
        # Tunnel drivers put an unconfigured device into every namespace, so look for addresses, not names.
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.family in (socket.AF_INET, socket.AF_INET6) for address in addresses):
                raise NotIsolated(f"the network is not a new, empty one ({name} has an address).")
        with socket.socket() as control:
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
