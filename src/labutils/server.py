"""A private Ollama, for when none is running: found or installed, started, and always stopped."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from labutils import paths
from labutils.clients import Endpoint, connect
from labutils.errors import LabError, ServerGone

START_TIMEOUT_S = 90
MAC_APP = Path("/Applications/Ollama.app/Contents/Resources/ollama")

# `cat` returns when the pipe from our process closes, which even SIGKILL brings about.
_STOP_WITH_PARENT = (
    'exec 3<&0; (trap "" TERM; cat <&3; kill -TERM 0; sleep 1; kill -KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null'
)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def tied_process(command: list[str], env: dict[str, str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """A process that ends, with all its children, when this block or this process does."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _STOP_WITH_PARENT, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=env,
            start_new_session=True,
        )
    try:
        with process:  # closes the pipe, then waits
            yield process
    finally:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)  # the watcher, and any child that outlived its parent


def wait_until_up(process: subprocess.Popen[bytes], endpoint: Endpoint, log: Path) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        try:
            connect(endpoint)
        except LabError:
            time.sleep(0.05)
        else:
            return
    last_words = "".join(log.read_text(errors="replace").strip().splitlines()[-1:])
    raise ServerGone(f"The server did not start ({last_words}). Its log is {log}.")


def install_marker(package: str) -> Path:
    """Exists once the package is whole."""
    return paths.tools() / package.replace("=", "-") / ".complete"


def install(package: str, program: str) -> Path:
    """A program from conda-forge, under our own folder. The package may name a version, as in `nodejs=24`."""
    installed = install_marker(package)
    prefix = installed.parent
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(prefix.with_suffix(".lock")):
        if not installed.exists():
            print(f"Installing {package} from conda-forge into {prefix} ...", flush=True)
            # In its own process: a notebook already runs an event loop.
            done = subprocess.run([sys.executable, "-m", __name__, package, prefix], stderr=subprocess.PIPE, text=True)
            if done.returncode:
                cause = "".join(done.stderr.strip().splitlines()[-1:])
                raise LabError(
                    f"Could not install {package} from conda-forge ({cause}). "
                    "Check the network and free disk space, or install it yourself."
                )
            installed.touch()
    return prefix / "bin" / program


async def _install(package: str, prefix: Path) -> None:
    import rattler

    cache = prefix.with_name(f"{prefix.name}-downloads")
    # Without __cuda the solver takes the small build; the CUDA one is gigabytes.
    system = [found for found in rattler.VirtualPackage.detect() if "cuda" not in str(found.into_generic())]
    records = await rattler.solve(
        ["conda-forge"], [package], gateway=rattler.Gateway(cache_dir=cache), virtual_packages=system
    )
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False)
    shutil.rmtree(cache)


def users_ollama() -> str | None:
    return shutil.which("ollama") or (str(MAC_APP) if MAC_APP.exists() else None)


@contextmanager
def private_ollama(settings: dict[str, str] | None = None) -> Iterator[Endpoint]:
    """The user's binary with their models, or ours with its own: one version must not rewrite another's store."""
    port = free_port()
    env = os.environ | (settings or {}) | {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NOPRUNE": "1"}
    home = paths.tools() / "ollama-home"
    home.mkdir(parents=True, exist_ok=True)
    binary = users_ollama()
    if binary is None:
        binary = str(install("ollama", "ollama"))
        env |= {"HOME": str(home), "OLLAMA_MODELS": str(home / "models")}
    endpoint, log = Endpoint(f"http://127.0.0.1:{port}"), home / "server.log"
    with tied_process([binary, "serve"], env, log) as process:
        wait_until_up(process, endpoint, log)
        yield endpoint


if __name__ == "__main__":
    asyncio.run(_install(sys.argv[1], Path(sys.argv[2])))
    os._exit(0)  # rattler's worker threads can crash an interpreter that is shutting down
