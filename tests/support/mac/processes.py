"""The simulated Mac's processes, and the processor time that they add up to."""

import os
from collections import namedtuple
from types import SimpleNamespace

import psutil

BROWSER_CORES = 0.3
RUNNER_CORES = 0.2  # a runner leaves most of its work to the GPU
FIRST_FAKE_PID = 5_000_000  # above any real one, so that a signal sent to it reaches nothing

ProcessTimes = namedtuple("ProcessTimes", "user system children_user children_system")
SystemTimes = namedtuple("SystemTimes", "user nice system idle")


class Process:
    def __init__(self, pid, command, cpu_seconds=0.0, env=None):
        self.pid = pid
        self._command = command
        self._cpu_seconds = cpu_seconds
        self._env = env or {}

    def name(self):
        return self._command[0].rpartition("/")[2]

    def cmdline(self):
        return self._command

    def environ(self):
        return self._env

    def cpu_times(self):
        return ProcessTimes(self._cpu_seconds, 0.0, 0.0, 0.0)

    def net_connections(self, kind):
        port = self._env.get("OLLAMA_HOST", "").rpartition(":")[2] if self._command[1:] == ["serve"] else None
        return [SimpleNamespace(status=psutil.CONN_LISTEN, laddr=SimpleNamespace(port=int(port)))] if port else []

    def children(self, recursive):
        return []

    def memory_info(self):
        return SimpleNamespace(rss=50_000_000)  # without what the GPU holds


class RootProcess(Process):
    def _refuse(self):
        raise psutil.AccessDenied(self.pid)

    cmdline = environ = cpu_times = net_connections = _refuse


class FlakyProcess(Process):
    """Fails as psutil 7.2.2 can on macOS (giampaolo/psutil#2854)."""

    def _fail(self):
        raise SystemError("<built-in function proc_cmdline> returned a result with an exception set")

    name = cmdline = environ = _fail


def _other_programs(state):
    uptime, bursts = state.uptime(), state.machine.bursts
    programs = [Process(FIRST_FAKE_PID + 1, ["/Applications/Safari.app/Contents/MacOS/Safari"], BROWSER_CORES * uptime)]
    if bursts:
        programs.append(Process(FIRST_FAKE_PID + 2, ["mdworker_shared"], bursts.cores * bursts.seconds_on(uptime)))
    return programs


def _all_processes(state):
    yield RootProcess(FIRST_FAKE_PID, ["/sbin/launchd"])
    if state.machine.flaky_psutil:
        yield FlakyProcess(FIRST_FAKE_PID + 3, ["flaky"])
    yield from _other_programs(state)
    for server in state.servers():
        yield Process(server["pid"], [str(state.ollama_program), "serve"], env=server["env"])
        for runner in server["runners"]:
            yield Process(runner["pid"], runner["command"], RUNNER_CORES * runner["busy_s"], server["env"])
    yield psutil.Process()


def process_iter(state, attrs=None, ad_value=None):
    for process in _all_processes(state):
        if attrs:
            process.info = {name: _attribute(process, name, ad_value) for name in attrs}
        yield process


def _attribute(process, name, if_denied):
    try:
        return process.pid if name == "pid" else getattr(process, name)()
    except psutil.AccessDenied:
        return if_denied


def cpu_times(state):
    """As on a real machine, the total keeps the time of runners that have ended."""
    own = os.times()
    user = own.user + RUNNER_CORES * state.clock.gpu_seconds
    user += sum(program.cpu_times().user for program in _other_programs(state))
    return SystemTimes(user, 0.0, own.system, state.machine.cores * state.uptime() - user - own.system)
