"""Installs an agent from its makers' npm packages, under our own folder and with the user's word."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from labutils.common import paths
from labutils.common.consent import agreed
from labutils.common.errors import LabError
from labutils.common.processes import tied_process
from labutils.servers import conda, private_server
from labutils.servers.conda import install_marker
from labutils.traffic.agents.description import Agent, fill_in

NPM_TIMEOUT_S = 3600
RUNTIMES = {"nodejs=24": "node", "ripgrep": "rg"}
# Downloaded, and on disk.
_CONDA_MB = {"nodejs=24": (50, 180), "ripgrep": (5, 15), "ollama": (30, 80), "llama.cpp": (200, 950)}


def platform_names() -> dict[str, str]:
    """Return this system and processor as npm packages spell them."""
    arm = platform.machine() in ("arm64", "aarch64")
    return {"os": sys.platform, "arch": "arm64" if arm else "x64", "cpu": "aarch64" if arm else "x64"}


def folder_of(name: str) -> Path:
    return paths.tools() / "agents" / name


def _manifest(agent: Agent) -> str:
    packages = fill_in(agent.packages, platform_names() | {"version": agent.version})
    return json.dumps({"private": True, "dependencies": packages})


def _installed(name: str, agent: Agent) -> bool:
    """Return whether this very version is installed. Its marker is written last, and names the packages."""
    marker = folder_of(name) / ".complete"
    return marker.exists() and marker.read_text() == _manifest(agent)


def real_servers() -> dict[str, str]:
    return {"llama.cpp": "llama-server"} | ({} if private_server.users_ollama() else {"ollama": "ollama"})


def confirm_download(agents: dict[str, Agent], with_servers: bool, download: bool) -> None:
    programs = RUNTIMES | (real_servers() if with_servers else {})
    missing = {package: _CONDA_MB[package] for package in programs if not install_marker(package).exists()}
    missing |= {a.title: (a.download_mb, a.disk_mb) for name, a in agents.items() if not _installed(name, a)}
    if not missing:
        return
    fetched, on_disk = map(sum, zip(*missing.values(), strict=True))
    print(
        f"To install from npm and conda-forge: {', '.join(missing)}.\n"
        f"That downloads about {fetched:,} MB and takes about {on_disk:,} MB in {paths.tools()}.",
        flush=True,
    )
    if not (download or agreed("Download them?")):
        raise LabError("Nothing was downloaded. Add --download to go ahead, or pick fewer agents.")


def runtime_path() -> str:
    """Return a PATH with our Node and ripgrep, and none of what the user has added to the system."""
    ours = [str(conda.install(package, program).parent) for package, program in RUNTIMES.items()]
    return ":".join([*ours, "/usr/bin", "/bin", "/usr/sbin", "/sbin"])


def install(name: str, agent: Agent) -> None:
    folder, env = folder_of(name), os.environ | {"PATH": runtime_path()}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if _installed(name, agent):
            return
        print(f"Installing {agent.title} {agent.version} from npm into {folder} ...", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        (folder / "package.json").write_text(_manifest(agent))
        cache, log = folder / "npm-cache", folder / "install.log"
        command = ["npm", "install", f"--prefix={folder}", f"--cache={cache}", "--ignore-scripts", "--include=optional"]
        command += ["--legacy-peer-deps", "--no-package-lock", "--no-audit", "--no-fund", "--no-update-notifier"]
        command += ["--loglevel=error", "--logs-max=0"]
        if agent.published_before:  # pins the dependencies too, with no lock file
            command.append(f"--before={agent.published_before}")
        try:
            with tied_process(command, env, log) as npm:
                failed = npm.wait(NPM_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise LabError("npm did not finish within an hour. Check the network and try again.") from None
        if failed:
            cause = " ".join(log.read_text(errors="replace").replace("npm error", "").split())[:200]
            raise LabError(f"npm could not install it ({cause}). Check the network and free disk space.")
        shutil.rmtree(cache)
        (folder / ".complete").write_text(_manifest(agent))
