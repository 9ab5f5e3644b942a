"""The meters cannot be run here, so they are stood in for, after their makers' documentation."""

import sys
from types import SimpleNamespace

import pandas as pd
import papermill
import pytest

from labutils import load_run
from labutils.common import paths
from labutils.measure import energy
from labutils.study import notebooks
from labutils.tables import energy_per_request

# A card that draws 20 W, plus WORKING watts for as long as the server's processes are on the CPU.
FAKE_NVML = """
import time, psutil
class NVMLError(Exception): pass
def nvmlInit(): pass
def nvmlDeviceGetCount(): return 1
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetTotalEnergyConsumption(card):
    servers = [process for process in psutil.process_iter(["name"]) if process.info["name"] == "ollama"]
    return int(1000 * (20 * time.monotonic() + WORKING * sum(sum(process.cpu_times()[:2]) for process in servers)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="stands in for the NVIDIA meter")
@pytest.mark.parametrize("working_watts", [100, 0])
@pytest.mark.long
def test_joules_are_above_idle_and_a_meter_that_sees_nothing_gives_none(ollama, tmp_path, monkeypatch, working_watts):
    (tmp_path / "pynvml.py").write_text(f"WORKING = {working_watts}{FAKE_NVML}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    paths.use_this_python()
    sizes = {"tokens": 8000, "repeats": 1, "window_s": 0.5, "side_repeats": 1}
    parameters = {"run_dir": str(tmp_path / "run"), "host": ollama, "model": "builtin", **sizes}
    papermill.execute_notebook(notebooks.discover()["06_energy"], None, parameters, cwd=tmp_path, progress_bar=False)
    run = load_run(tmp_path / "run")
    windows = run.experiment("hits_and_misses").dropna(subset="window_s")
    assert len(windows) == 6 and (windows.window_s >= 0.5).all()
    outcome, caption = run.outcomes["energy-2x"], run.findings["06_energy"].items["outputs"].text
    if working_watts:
        assert outcome.measured > 1.3 and outcome.verdict == "same_effect" and "NVIDIA" in caption
    else:
        assert outcome.verdict == "not_measured" and "No energy was measured" in caption
    assert run.outcomes["prefill-slows-others"].needs == "slots"  # Ollama has one slot


def test_idle_is_subtracted_and_a_stuck_counter_is_left_out():
    same = {"trial": "t", "max_output": 1, "window_output": 2, "prompt_tokens": 9, "window_s": 10, "total_s": 0.05}
    same |= {"gpu_idle_watts": 2, "cpu_idle_watts": 0}
    windows = [
        same | {"case": "miss", "window_requests": 2, "gpu_joules": 220, "cpu_joules": 50},
        same | {"case": "hit", "window_requests": 100, "gpu_joules": 120, "cpu_joules": 0},
    ]
    table = energy_per_request(pd.DataFrame(windows))
    assert list(table.request_s) == [0.05, 0.05]  # the window also holds our own checks between requests
    assert list(table.joules) == [100, 1] and "cpu_joules" not in table


def test_apples_millijoules_become_joules_and_a_remote_server_has_no_meter(monkeypatch):
    reading = SimpleNamespace(gpu_mj=1500, cpu_total_mj=250, dram_mj=None, ane_mj=0)
    monitor = SimpleNamespace(get_cumulative_energy=lambda: reading)
    monkeypatch.setitem(sys.modules, "zeus_apple_silicon", SimpleNamespace(AppleEnergyMonitor=lambda: monitor))
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert energy.find_meter(server_is_local=True).read() == {"gpu": 1.5, "cpu": 0.25, "ane": 0}
    assert energy.find_meter(server_is_local=False) is None
