"""The real commands on simulated Macs. Times here are virtual: they test our plans, and measure nothing."""

import json
import os
import pty
import signal

import pytest

from labutils import load_run, tables
from labutils.servers.connection import CALM_PATIENCE_S
from support.commands import claims_of, labutils, pages_of, start, wait_for, write_notebook
from support.mac import GB, GIB, M1_8GB, M5_16GB, M5_64GB, Bursts, simulated_mac

pytestmark = pytest.mark.slow

HEADLINES = ["speedup", "head-break", "depth-128k", "prefill-2.7x"]
SWEEPS = ["lengths_swept", "one_edit_swept", "rates_swept", "edits_anywhere"]
CONFIRMED = ("reproduced", "same_effect")


def study(mac, tmp_path, *more, **options):
    return labutils("study", "--run", "run", *more, cwd=tmp_path, env=mac.env, **options)


def check(mac, tmp_path, *more):
    return json.loads(labutils("check", "--json", *more, cwd=tmp_path, env=mac.env, expect=None).stdout)


def attempts_in(folder):
    return [json.loads(line)["trial"] for line in (folder / "trials.jsonl").read_text().splitlines()]


def test_the_articles_laptop_runs_the_whole_study_at_the_articles_size(tmp_path):
    with simulated_mac(tmp_path, M5_16GB) as mac:
        assert check(mac, tmp_path)["verdict"] == "working"
        began = mac.now()
        study(mac, tmp_path)
        minutes = (mac.now() - began) / 60
    run = load_run(tmp_path / "run")
    assert not run.manifest.cuts and not run.problems and 35 < minutes < 47
    assert (
        run.outcomes["speedup"].tokens == pytest.approx(13_220, abs=5) and run.outcomes["depth-128k"].tokens > 128_000
    )
    assert all(run.outcomes[name].verdict in CONFIRMED for name in [*HEADLINES, "energy-2x"])
    assert tables.resume_points(run.samples).is_plain and tables.capacity(run.samples).conversations > 2
    assert set(SWEEPS) <= set(run.samples.experiment)
    assert not any(request.get("swapping") for request in mac.requests()) and mac.peak_bytes() < 9 * GIB
    assert "Simulated Apple M5" in pages_of(tmp_path / "run/report.pdf")[0]

    trials = [trial for trial in attempts_in(tmp_path / "run") if trial["experiment"] != "drift_probe"]
    first_pass = [trial for trial in trials if trial["repeat"] == 0]
    assert trials[: len(first_pass)] == first_pass
    assert sum(trial["duration_s"] for trial in first_pass) < 34 * 60
    shared = [trial for trial in trials if trial["experiment"] == "cases_a_to_e"]
    assert len(shared) == run.outcomes["speedup"].n == run.outcomes["head-break"].n
    assert run.experiment("grow_and_break").unloaded_first.sum() == 1

    # llama3.2 prints tools in the last user turn, where changing them would look free.
    assert "last user turn" in run.findings["07_break_causes"].items["tools"].text
    costs = tables.broken_against_fixed(run.experiment("broken_and_fixed").query("turns == 10"))
    assert costs.tokens["tool added last"] > 4_000 and run.outcomes["advice"].verdict == "same_effect"


def test_tuning_keeps_to_its_minutes_and_its_memory_and_leaves_the_running_ollama_alone(tmp_path):
    with simulated_mac(tmp_path, M5_16GB, settings={"LLAMA_ARG_CACHE_RAM": "0"}) as mac:
        (users_own,), began = mac.server_pids(), mac.now()
        result = json.loads(labutils("tune", "--json", cwd=tmp_path, env=mac.env).stdout)
        assert mac.now() - began < 15 * 60 and mac.server_pids() == [users_own]
    assert result["baseline"]["settings"]["LLAMA_ARG_CACHE_RAM"] == "0" and result["confirmed"]
    assert result["best"]["settings"]["LLAMA_ARG_CACHE_RAM"] != "0" and result["best"]["memory_mb"] > 2_000
    assert {request["method"] for request in mac.requests() if request["server"] == users_own} == {"GET"}
    assert not any(request.get("swapping") for request in mac.requests())


@pytest.mark.long
def test_three_headlines_come_first_and_ctrl_c_leaves_their_report(tmp_path):
    def unmeasured():
        return [name for name, claim in claims_of(report.parent).items() if claim["measured"] is None]

    report = tmp_path / "run/report.pdf"
    with simulated_mac(tmp_path, M5_16GB) as mac:
        with start("study", "--run", "run", cwd=tmp_path, env=mac.env) as process:
            wait_for(lambda: report.exists() and "prefill-2.7x" not in unmeasured())
            process.send_signal(signal.SIGINT)
            process.communicate()
        assert process.returncode == 130
        trials = attempts_in(report.parent)
        early = next(index for index, trial in enumerate(trials) if trial["experiment"] == "three_conversations")
        calibrating_s = 30
        assert calibrating_s + sum(trial["duration_s"] for trial in trials[: early + 1]) < 5 * 60
        page = pages_of(report)[0]
        assert "provisional" in page and "is missing. It has not run" not in page
        claims = claims_of(tmp_path / "run")
        assert [claims[name]["verdict"] for name in ("speedup", "head-break", "prefill-2.7x")] == ["reproduced"] * 3

        study(mac, tmp_path, "--only", "speedup", "--minutes", "1")
    assert "provisional" in pages_of(tmp_path / "run/report.pdf")[0]  # other notebooks have still not run


@pytest.mark.long
def test_a_small_mac_with_no_ollama_downloads_nothing_and_saves_memory(tmp_path):
    with simulated_mac(tmp_path, M1_8GB) as mac:
        assert check(mac, tmp_path)["verdict"] == "working"
        assert "LLAMA_ARG_CACHE_RAM" not in mac.server_env()  # a check is of the defaults
        done = study(mac, tmp_path, "--repeats", "1")
        assert not mac.pulls() and mac.installs() and mac.server_env()["LLAMA_ARG_CACHE_RAM"] == "1024"
    assert "There is memory for" in done.stdout
    assert all(claims_of(tmp_path / "run")[name]["verdict"] in CONFIRMED for name in HEADLINES)
    assert "LLAMA_ARG_CACHE_RAM=1024" in "".join(pages_of(tmp_path / "run/report.pdf")).replace(" ", "")


@pytest.mark.long
def test_a_large_mac_is_offered_its_hybrid_mlx_model_and_studies_it(tmp_path):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"1\n1\n")
    with simulated_mac(tmp_path, M5_64GB) as mac:
        mac.preload("qwen3.5:9b")  # at Ollama's default context, which MLX then never changes
        result = check(mac, tmp_path)
        done = study(mac, tmp_path, "--repeats", "1", stdin=terminal)
        assert not mac.pulls()
    os.close(keyboard), os.close(terminal)
    assert (result["verdict"], result["model"], result["clock"]) == ("working", "qwen3.5:9b", "caller")
    assert result["agent_prompt"] == "fits" and "qwen3.5:9b (" in done.stdout
    run = load_run(tmp_path / "run")
    model = run.manifest.models["main"]
    assert (model.engine, model.stepped, model.kv_bytes_per_token) == ("mlx", True, 32 * 1024)
    assert not run.missing and run.outcomes["depth-128k"].tokens > 128_000
    assert (run.samples.clock == "caller").all() and 10 < run.outcomes["speedup"].measured < 1_000
    assert run.outcomes["prefill-2.7x"].verdict == "inconclusive"  # its checkpoints lower the hit rates
    assert run.experiment("three_requests").endpoint.nunique() == 2
    fixes = run.experiment("broken_and_fixed").query("case == 'fixed'")
    assert (fixes.prompt_tokens - fixes.cached_reported).max() < 100 and run.outcomes["advice"].verdict == "same_effect"


def test_with_nobody_to_ask_the_installed_models_are_named(tmp_path):
    with simulated_mac(tmp_path, M5_64GB) as mac:
        done = study(mac, tmp_path, "--only", "setup")
    assert "add --model with one of: qwen3.5:9b" in done.stdout and "built-in model" in done.stdout


def test_hit_rates_that_nobody_counted_on_a_hybrid_earn_no_verdict(tmp_path):
    with simulated_mac(tmp_path, M5_16GB, models=("qwen3.5:0.8b",), counts=False, version="0.33.2") as mac:
        study(mac, tmp_path, "--model", "qwen3.5:0.8b", "--only", "prefill_cost", "--repeats", "1")
    claim = claims_of(tmp_path / "run")["prefill-2.7x"]
    assert claim["verdict"] == "inconclusive" and "resumes in steps" in claim["notes"][0]


@pytest.mark.parametrize(("model", "stepped"), [("qwen3.5:9b", True), ("qwen3:4b-mlx", False)])
@pytest.mark.parametrize("counts", [True, False])
def test_steps_are_found_from_behaviour_where_no_metadata_shows_them(tmp_path, model, stepped, counts):
    unknown_family = f"""
from labutils.clients import model_layers
from labutils.measure.calibration import calibrate
from labutils.servers.server import ServerOptions, open_connection

model_layers._FULL_ATTENTION_EVERY.clear()
with open_connection(ServerOptions(model="{model}")) as connection:
    before = connection.model.stepped
    calibrate(connection.sized_for(13_220))
print(before, connection.model.stepped)
"""
    with simulated_mac(tmp_path, M5_16GB, models=(model,), counts=counts) as mac:
        assert labutils(python=["-c", unknown_family], cwd=tmp_path, env=mac.env).stdout == f"False {stepped}\n"


def test_swapping_stops_the_trial_and_lowers_the_size(tmp_path):
    with simulated_mac(tmp_path, M5_16GB, floor=int(10.5 * GIB)) as mac:
        done = study(mac, tmp_path, "--only", "speedup,prefix_break", "--repeats", "1")
    run = load_run(tmp_path / "run")
    size = run.outcomes["speedup"].tokens
    assert 4_000 < size < 13_000 and run.outcomes["head-break"].tokens == size
    assert "swapped" in done.stdout and "lowered from 13,220" in pages_of(tmp_path / "run/report.pdf")[0]
    assert not run.trials.disturbed.any() and run.outcomes["head-break"].measured == pytest.approx(1, abs=0.1)
    assert set(run.left_out.reason) == {"the machine was swapping"}


def test_a_named_size_is_refused_only_past_physical_memory_and_before_any_download(tmp_path):
    with simulated_mac(tmp_path, M5_16GB, models=()) as mac:
        refused = study(mac, tmp_path, "--download", "--tokens", "120000", "--only", "1,3", expect=1)
        assert "this machine has 16.0 GiB" in refused.stderr and not mac.pulls()
        warned = study(mac, tmp_path, "--download", "--tokens", "40000", "--only", "setup")
        assert "Memory may run short" in warned.stdout and mac.pulls() == ["qwen3:4b"]
    assert load_run(tmp_path / "run").manifest.sizes["main"] == 40_000


def test_a_default_that_cannot_fit_is_not_downloaded(tmp_path):
    with simulated_mac(tmp_path, M1_8GB, memory=6 * GIB, available=2 * GB) as mac:
        done = study(mac, tmp_path, "--download", "--only", "setup")
        assert not mac.pulls() and "would not fit in memory" in done.stdout


def test_a_system_that_will_not_be_looked_at_fails_no_trial_and_gets_no_all_clear(tmp_path):
    with simulated_mac(tmp_path, M5_16GB, flaky_psutil=True) as mac:
        assert check(mac, tmp_path)["verdict"] == "working"
        study(mac, tmp_path, "--only", "speedup", "--repeats", "1")
    assert claims_of(tmp_path / "run")["speedup"]["verdict"] == "reproduced"
    assert "would not tell us about swapping" in pages_of(tmp_path / "run/report.pdf")[0]


@pytest.mark.parametrize(
    ("model", "fate"), [("qwen3:8b", "silently_truncated"), ("jinja-only:1b", "refused"), ("qwen3:4b-mlx", "fits")]
)
def test_check_knows_what_becomes_of_an_agents_prompt(tmp_path, model, fate):
    with simulated_mac(tmp_path, M5_16GB, models=(model,), available=4 * GB) as mac:
        result = check(mac, tmp_path, "--model", model)
    assert (result["verdict"], result["agent_prompt"]) == ("working", fate) and result["speedup"] < 100


@pytest.mark.long
def test_a_disturbed_trial_is_kept_marked_and_measured_again(tmp_path):
    bursts = Bursts(cores=9, seconds=CALM_PATIENCE_S - 1, period=200, slowdown=3)  # the study can wait one out
    with simulated_mac(tmp_path, M5_16GB, bursts=bursts) as mac:
        study(mac, tmp_path, "--only", "prefix_break")
    run = load_run(tmp_path / "run")
    head_break = run.outcomes["head-break"]
    assert head_break.verdict == "reproduced" and head_break.n == 6 and head_break.high < 1.3
    assert "cases_a_to_e" in set(run.left_out.experiment) and not set(run.left_out.trial) & set(run.samples.trial)
    assert "count towards no result" in pages_of(tmp_path / "run/report.pdf")[0]


@pytest.mark.long
def test_an_open_verdict_gets_more_trials_in_fixed_stages(tmp_path):
    unseen = Bursts(cores=0.1, seconds=20, period=500, slowdown=3)  # as when another program takes the GPU
    with simulated_mac(tmp_path, M5_16GB, bursts=unseen) as mac:
        done = study(mac, tmp_path, "--only", "prefix_break", "--minutes", "60")
    counts = {
        line.partition(" repeats=")[2].partition(",")[0] for line in done.stdout.splitlines() if "finished" in line
    }
    head_break = load_run(tmp_path / "run").outcomes["head-break"]
    assert head_break.verdict == "reproduced" and head_break.n in (12, 24) and counts <= {"1", "6", "12", "24"}


@pytest.mark.long
def test_minutes_and_repeats_can_be_added_to_a_finished_run(tmp_path):
    def trials():
        return claims_of(tmp_path / "run")["speedup"]["n"]

    with simulated_mac(tmp_path, M5_16GB) as mac:
        assert "Time ran out" in study(mac, tmp_path, "--only", "speedup", "--minutes", "4").stdout
        first, kept = trials(), (tmp_path / "run/trials.jsonl").read_bytes()
        study(mac, tmp_path)
        assert 1 <= first == trials() < 6
        assert "Time ran out" not in study(mac, tmp_path, "--minutes", "20").stdout
        assert trials() == 6
        study(mac, tmp_path, "--repeats", "8")
        assert trials() == 8 and (tmp_path / "run/trials.jsonl").read_bytes().startswith(kept)
        assert "not taken away" in study(mac, tmp_path, "--repeats", "3", expect=1).stderr


@pytest.mark.long
def test_short_of_time_the_sizes_shrink_and_the_study_keeps_to_its_minutes(tmp_path):
    with simulated_mac(tmp_path, M5_16GB) as mac:
        assert "Even the smallest study" in study(mac, tmp_path, "--minutes", "0.1", expect=1).stderr
        began = mac.now()
        study(mac, tmp_path, "--only", "1,2,3,4", "--minutes", "8")
        assert 5 * 60 < mac.now() - began < 9 * 60
    run = load_run(tmp_path / "run")
    assert "depth in tokens from 130,000" in run.manifest.cuts[-1]
    assert all(run.outcomes[name].measured for name in HEADLINES)


OWN_NOTEBOOK = """
%matplotlib inline
from labutils import open_run
from labutils.prompts import QUESTION

run = open_run("20_mine", "Mine", run_dir, longest=13_220)


def one_read(trial):
    trial.ask("cold", trial.fresh_prompt(13_220), QUESTION)


samples = run.measure(one_read, 4)
with open(run.folder / "visits", "a") as file:
    file.write("x")
"""


@pytest.mark.long
def test_a_users_notebook_is_estimated_from_its_trials_and_its_analysis_runs_once(tmp_path):
    write_notebook(tmp_path, "20_mine", OWN_NOTEBOOK)
    with simulated_mac(tmp_path, M5_16GB) as mac:
        study(mac, tmp_path, "--only", "mine")
    run = load_run(tmp_path / "run")
    assert run.manifest.plan["20_mine"].seconds == pytest.approx(run.trials.duration_s.sum(), rel=0.35)
    assert len(run.trials) == 4 and (tmp_path / "run/visits").read_text() == "x"


@pytest.mark.long
def test_a_trial_that_would_never_end_in_a_dry_run_still_runs(tmp_path):
    endless = OWN_NOTEBOOK.replace(
        'trial.ask("cold", trial.fresh_prompt(13_220), QUESTION)',
        'while "eval_count" not in trial.ask("until", "a b", QUESTION).reply.fields:\n        pass',
    )
    write_notebook(tmp_path, "20_mine", endless)
    with simulated_mac(tmp_path, M5_16GB) as mac:
        assert "not estimated" in study(mac, tmp_path, "--only", "mine").stdout
    assert len(load_run(tmp_path / "run").trials) == 4


@pytest.mark.long
def test_a_later_pass_that_fails_keeps_the_earlier_findings(tmp_path):
    write_notebook(tmp_path, "20_mine", OWN_NOTEBOOK + "run.say('a', 'first')")
    with simulated_mac(tmp_path, M5_16GB) as mac:
        study(mac, tmp_path, "--only", "mine")
        write_notebook(tmp_path, "20_mine", OWN_NOTEBOOK + "run.say('a', 'second'); 1 / 0")
        assert "ZeroDivisionError" in study(mac, tmp_path, expect=1).stderr
    assert load_run(tmp_path / "run").findings["20_mine"].items["a"].text == "first"
    assert "The last pass of 20_mine failed" in pages_of(tmp_path / "run/report.pdf")[0]
    assert "ZeroDivisionError" in (tmp_path / "run/notebooks/20_mine.ipynb").read_text()
