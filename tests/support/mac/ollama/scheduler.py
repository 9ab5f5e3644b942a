"""Loads, reloads, evicts and expires runners, by the rules of Ollama's server/sched.go."""

import itertools
import os
import random
import threading
from dataclasses import dataclass

from support.mac.machines import GIB
from support.mac.ollama import ApiError
from support.mac.ollama.llama_server import LlamaServer
from support.mac.ollama.mlx import Mlx
from support.mac.ollama.store import Manifest
from support.mac.ollama.timing import LOCAL_ZONE, Timeline, keep_alive_seconds, timestamp
from support.mac.processes import FIRST_FAKE_PID

START_S = 0.3
LOADED_BYTES_PER_S = 2.5e9


@dataclass
class Runner:
    manifest: Manifest  # the model that loaded it, which later requests may not be for
    engine: LlamaServer | Mlx
    context: int
    batch: int | None  # None if Ollama chose it
    pid: int
    keep_alive: float
    expires_at: float
    busy_s: float = 0.0


def _key(manifest):
    """A copy of a GGUF model shares its runner, but a copy of an MLX model gets a second one."""
    return manifest.digest if manifest.build.is_mlx else manifest.blob


def _automatic_batch(context):
    if context <= 4096:
        return 512
    return 1024 if context <= 32_768 else 2048


def _needs_reload(runner, context, batch):
    if runner.manifest.build.is_mlx:
        return False
    if batch is None and runner.batch is None:
        return context != runner.context
    return (context, batch or 512) != (runner.context, runner.batch or _automatic_batch(runner.context))


class Scheduler:
    def __init__(self, state, env):
        self.state = state
        self.slot = threading.Lock()  # held for a whole request, and for any change to the runners
        self._env = env
        self._runners = {}
        self._random = random.Random(state.machine.seed)
        self._pids = itertools.count(FIRST_FAKE_PID + 100 + os.getpid() % 1000 * 10_000)
        self._peak_bytes = 0

    def timeline(self):
        return Timeline(self.state, self._random)

    def _default_context(self):
        if context := int(self._env.get("OLLAMA_CONTEXT_LENGTH") or 0):
            return context
        if self.state.machine.gpu_memory >= 47 * GIB:
            return 262_144
        return 32_768 if self.state.machine.gpu_memory >= 23 * GIB else 4096

    def acquire(self, manifest, options):
        """Return the model's runner, and the seconds that loading it takes, which are 0 if it was loaded."""
        self._drop_expired()
        build = manifest.build
        context = min(options.get("num_ctx") or self._default_context(), build.context)
        batch = options.get("num_batch")
        runner = self._runners.get(_key(manifest))
        if runner and not _needs_reload(runner, context, batch):
            return runner, 0

        if build.is_mlx and build.weights > self.state.machine.gpu_memory:
            raise ApiError(500, f"model requires {build.weights / GIB:.1f} GiB but less is available")
        self._runners.pop(_key(manifest), None)
        if build.is_mlx:
            engine = Mlx(build)
        else:
            engine = LlamaServer(build, context, batch or _automatic_batch(context), self._env)
        self._make_room(engine.reported_bytes())
        keep_alive = keep_alive_seconds(self._env.get("OLLAMA_KEEP_ALIVE") or "5m")
        expires_at = self.state.clock.now() + keep_alive
        runner = Runner(manifest, engine, context, batch, next(self._pids), keep_alive, expires_at)
        self._runners[_key(manifest)] = runner
        self.publish()
        return runner, START_S + build.weights / LOADED_BYTES_PER_S

    def _make_room(self, needed_bytes):
        most_runners = int(self._env.get("OLLAMA_MAX_LOADED_MODELS") or 0) or 3
        for runner in sorted(self._runners.values(), key=lambda one: (one.keep_alive, _key(one.manifest))):
            taken_bytes = sum(other.engine.reported_bytes() for other in self._runners.values())
            if len(self._runners) < most_runners and taken_bytes + needed_bytes <= self.state.machine.gpu_memory:
                return
            del self._runners[_key(runner.manifest)]

    def release(self, runner, keep_alive):
        """The runner is idle again, so its time to expire starts anew."""
        if keep_alive is not None:
            runner.keep_alive = keep_alive_seconds(keep_alive)
        runner.expires_at = self.state.clock.now() + runner.keep_alive
        self._drop_expired()
        self.publish()

    def unload(self, manifest):
        with self.slot:
            self._runners.pop(_key(manifest), None)
            self.publish()

    def expire_idle(self):
        if self.slot.acquire(blocking=False):
            try:
                self._drop_expired()
            finally:
                self.slot.release()

    def _drop_expired(self):
        now = self.state.clock.now()
        kept = {key: runner for key, runner in self._runners.items() if runner.expires_at > now}
        if len(kept) < len(self._runners):
            self._runners = kept
            self.publish()

    def publish(self):
        """Tell the rest of the simulated Mac what this server's runners hold and have done."""
        runners = [
            {"pid": one.pid, "command": one.engine.command, "bytes": one.engine.held_bytes(), "busy_s": one.busy_s}
            for one in self._runners.values()
        ]
        self.state.publish_server(self._env, runners)
        if (held_bytes := self.state.model_bytes()) > self._peak_bytes:
            self._peak_bytes = held_bytes
            self.state.log("peaks", bytes=held_bytes)

    def running(self):
        """Return the rows of /api/ps."""
        rows = []
        for runner in sorted(self._runners.values(), key=lambda one: one.expires_at, reverse=True):
            size = runner.engine.reported_bytes()
            row = runner.manifest.listing() | {
                "runner": runner.manifest.build.runner,
                "size": size,
                "size_vram": min(size, self.state.machine.gpu_memory),
                "context_length": runner.context,
                "expires_at": timestamp(runner.expires_at, LOCAL_ZONE),
            }
            rows.append(row)
        return rows
