"""The folder through which the test, the product and the stand-in servers share one machine."""

import json
import os
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import psutil

from support.mac.clock import FILE_BYTES, Clock
from support.mac.machines import GIB, Bursts, Machine

FOLDER_VARIABLE = "SIMULATED_MAC"
LEAST_AVAILABLE = GIB // 10


def write_json(path, value):
    """Replace the file in one step, because another process may be reading it."""
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(value))
    draft.replace(path)


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class State:
    def __init__(self, folder):
        self.folder = Path(folder)
        saved = json.loads((self.folder / "machine.json").read_text())
        bursts = saved["machine"].pop("bursts")
        self.machine = Machine(**saved["machine"], bursts=Bursts(**bursts) if bursts else None)
        self.host = saved["host"]  # stands for Ollama's usual address
        self._booted = saved["booted"]
        self._owner = saved["owner"]
        self.clock = Clock(self.folder / "clock")
        self.ollama_program = self.folder / "ollama"

    @classmethod
    def create(cls, folder, machine, host):
        (folder / "servers").mkdir()
        (folder / "clock").write_bytes(bytes(FILE_BYTES))
        (folder / "on").touch()
        saved = {"machine": asdict(machine), "host": host, "booted": time.time(), "owner": os.getpid()}
        write_json(folder / "machine.json", saved)
        return cls(folder)

    def is_on(self):
        """Servers end themselves once this is false, so that even a killed test leaves none behind."""
        return (self.folder / "on").exists() and is_alive(self._owner)

    def switch_off(self):
        (self.folder / "on").unlink()

    def uptime(self):
        return self.clock.now() - self._booted

    def log(self, name, **entry):
        with (self.folder / f"{name}.jsonl").open("a") as file:
            file.write(json.dumps({"time": self.clock.now(), **entry}) + "\n")

    def entries(self, name):
        path = self.folder / f"{name}.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def publish_server(self, env, runners):
        pid = os.getpid()
        write_json(self.folder / "servers" / f"{pid}.json", {"pid": pid, "env": env, "runners": runners})

    def servers(self):
        """Return the live servers. The product may start one of its own beside the user's."""
        paths = sorted((self.folder / "servers").glob("*.json"))
        return [json.loads(path.read_text()) for path in paths if is_alive(int(path.stem))]

    def model_bytes(self):
        return sum(runner["bytes"] for server in self.servers() for runner in server["runners"])

    def available_bytes(self):
        return max(LEAST_AVAILABLE, self.machine.available - self.model_bytes())

    def swap_bytes(self):
        return max(0, self.model_bytes() - (self.machine.memory - self.machine.floor))
