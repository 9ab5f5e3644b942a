"""Builds ./.venv with whatever is at hand. Runs on Python 3.9 with the standard library alone."""

import shutil
import subprocess
import sys
from pathlib import Path

VENV = Path(".venv").absolute()
SCRATCH = Path(".labutils/bootstrap").absolute()
SUPPORTED = (3, 11) <= sys.version_info < (3, 14)  # the Mac's energy meter has no wheel for 3.14

_FETCH_PYTHON = """
import asyncio, os, pathlib, sys, rattler

async def main(prefix, cache):
    gateway, system = rattler.Gateway(cache_dir=cache), rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["python=3.12", "pip"], gateway=gateway, virtual_packages=system)
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False)

asyncio.run(main(*map(pathlib.Path, sys.argv[1:])))
os._exit(0)  # rattler's worker threads can crash an interpreter that is shutting down
"""


def run(*command: object) -> None:
    if subprocess.run([str(part) for part in command]).returncode:
        sys.exit("Set-up failed; see the message above. Check the network and free disk space, then try again.")


def main() -> None:
    if SUPPORTED:
        run(sys.executable, "-m", "venv", VENV)
        return
    print(f"This is Python {sys.version.split()[0]}; fetching 3.12 from conda-forge into .venv ...", flush=True)
    helper = SCRATCH / "bin" / "python"
    run(sys.executable, "-m", "venv", SCRATCH)
    run(helper, "-m", "pip", "install", "--quiet", "--only-binary", ":all:", "py-rattler")
    run(helper, "-c", _FETCH_PYTHON, VENV, SCRATCH / "downloads")
    shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
