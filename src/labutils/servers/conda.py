"""Installs a program from conda-forge under our own folder, with no need for conda itself."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from labutils.common import paths
from labutils.common.errors import LabError


def install_marker(package: str) -> Path:
    """Return the file that exists once the package is wholly installed."""
    return paths.tools() / package.replace("=", "-") / ".complete"


def install(package: str, program: str) -> Path:
    """Install a package if it is missing, and return its program. It may name a version, as in `nodejs=24`."""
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


if __name__ == "__main__":
    asyncio.run(_install(sys.argv[1], Path(sys.argv[2])))
    os._exit(0)  # rattler's worker threads can crash an interpreter that is shutting down
