"""Notebooks that a user runs on a saved run: what they may change, and what they must not."""

import re
import shutil
import subprocess
import sys
import zipfile

import nbformat
import pandas as pd
import papermill
import pytest
from matplotlib import pyplot

from labutils import LabError, load_run, open_run, plots
from labutils.clients.address import Address
from labutils.clients.detect import client_for
from labutils.common import paths
from labutils.prompts import QUESTION
from labutils.reporting import comparison
from labutils.servers import builtin_model
from labutils.study import notebooks
from support import servers
from support.commands import SMALL, labutils, pages_of
from support.runs import REFERENCE, contents, own_copy_of_the_reference, run_notebook, shipped


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """The user's run under data/runs, seen from a kernel in notebooks/."""
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    return own_copy_of_the_reference(tmp_path / "data/runs/mine")


def test_opening_a_run_changes_nothing(mine):
    before = contents(mine)
    run = open_run("01_speedup", "A repeated prompt", mine)
    assert run.model.name.startswith(servers.SMOLLM) and run.parameter("repeats", None, default=6) == 3
    assert contents(mine) == before


def test_earlier_findings_stand_until_all_are_made_again_or_the_notebook_finishes(mine):
    def texts():
        return {name: item.text for name, item in load_run(mine).findings["20_mine"].items.items()}

    first = open_run("20_mine", "Mine", mine)
    first.say("a", "first")
    first.table("b", pd.DataFrame({"x": [1]}), "first")
    before = contents(mine)

    second = open_run("20_mine", "Mine", mine)
    second.table("b", pd.DataFrame({"x": [2]}), "second")
    second.derived("kept", pd.DataFrame({"x": [2]}))
    assert contents(mine) == before
    second.say("a", "second")
    assert texts() == {"a": "second", "b": "second"} and (mine / "tables/20_mine-b.csv").read_text() == "x\n2\n"

    third = open_run("20_mine", "Mine", mine)
    third.say("renamed", "third")
    assert texts() == {"a": "second", "b": "second"}
    third.finish()
    assert texts() == {"renamed": "third"} and not (mine / "tables/20_mine-b.csv").exists()


def test_a_notebook_that_stops_part_way_leaves_the_earlier_findings(mine, tmp_path):
    before = contents(mine)
    notebook = shipped("01_speedup")
    judged = next(index for index, cell in enumerate(notebook.cells) if 'run.judge("speedup"' in cell.source)
    notebook.cells.insert(judged + 1, nbformat.v4.new_code_cell("1 / 0"))
    with pytest.raises(papermill.PapermillExecutionError, match="ZeroDivisionError"):
        run_notebook(notebook, tmp_path, run_dir="data/runs/mine", repeats=2)
    assert contents(mine) == before


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "02_prefix_break" else pytest.mark.slow) for name in notebooks.discover()],
)
def test_given_only_the_reference_run_a_notebook_replays_its_verdicts(name, tmp_path, monkeypatch):
    """This fails once a shipped trial is edited. `make reference` then measures the run again."""
    monkeypatch.delenv("PYTHONPATH")  # with the real seaborn
    (tmp_path / "data").mkdir()
    (tmp_path / "data/reference").symlink_to(REFERENCE)
    before = contents(REFERENCE)
    shown = run_notebook(shipped(name), tmp_path, run_dir="../data/reference")
    assert contents(REFERENCE) == before and "never changed" in shown
    assert not re.search(r"[1-9]\d* trials measured", shown)
    stored = load_run(REFERENCE).findings[name]
    assert len(re.findall("trials measured", shown)) == len(stored.groups)
    for claim_id, outcome in stored.claims.items():
        measured = outcome.estimate.text(outcome.unit) if outcome.estimate else "–"
        verdict = outcome.verdict.replace("_", " ")
        assert re.search(f"<b>{verdict}</b> <code>{claim_id}</code>.*Here: {re.escape(measured)}", shown)


def test_a_replay_of_ones_own_run_rewrites_no_file(mine, tmp_path):
    stamps = {file: file.stat().st_mtime_ns for file in mine.rglob("*.json")}
    run_notebook(shipped("00_setup"), tmp_path, run_dir="data/runs/mine")
    assert {file: file.stat().st_mtime_ns for file in mine.rglob("*.json")} == stamps


def test_the_reference_and_another_versions_run_are_never_written_to(mine, tmp_path):
    def missing_trial(trial):
        trial.ask("cold", trial.fresh_prompt(300), QUESTION)

    zipfile.ZipFile(servers.ROOT / "tests/data/format-1.zip").extractall(tmp_path / "old")
    old = next((tmp_path / "old").rglob("run.json")).parent
    for folder, why in [(REFERENCE, "reference run"), (old, r"labutils 0\.1\.0")]:
        before = contents(folder)
        run = open_run("01_speedup", "A repeated prompt", folder)
        run.say("speedup", "something else")
        run.finish()
        with pytest.raises(LabError, match=why):
            run.measure(missing_trial, 1)
        assert contents(folder) == before
    assert "never changed" in labutils("study", "--run", REFERENCE, cwd=tmp_path, expect=1).stderr


@pytest.mark.parametrize("given", ["data/runs/mine", "../data/runs/mine", "./data/runs/mine/"])
@pytest.mark.parametrize("start", ["notebooks", "."])
def test_the_manuals_paths_mean_the_same_run_in_a_notebook(mine, tmp_path, monkeypatch, start, given):
    (tmp_path / "notebooks/data/runs/mine").mkdir(parents=True)  # a stray folder must not take its place
    monkeypatch.chdir(tmp_path / start)
    assert open_run("20_mine", "Mine", given).folder.samefile(mine)
    assert load_run(given).name == "mine" and not load_run(given).missing
    assert open_run("20_mine", "Mine", "data/runs/new").folder == tmp_path / "data/runs/new"


@pytest.mark.parametrize(("given", "message"), [("data", "holds other files"), ("mine.zip", "Unpack it")])
def test_what_is_not_a_run_folder_is_refused(mine, tmp_path, given, message):
    shutil.make_archive(tmp_path / "mine", "zip", mine)
    with pytest.raises(LabError, match=message):
        open_run("20_mine", "Mine", given)


def test_an_infinite_value_is_shown(mine, tmp_path):
    run = open_run("20_mine", "Mine", mine)
    run.table("ratios", pd.DataFrame({"ratio": [float("inf"), -float("inf"), float("nan"), 1e300, 1e-300]}), "Odd.")
    rows = load_run(mine).findings["20_mine"].items["ratios"].rows
    assert rows == [["ratio"], ["∞"], ["-∞"], ["unknown"], ["1e+300"], ["1e-300"]]
    labutils("report", mine, "--out", "out.pdf", cwd=tmp_path)
    assert "∞" in " ".join(pages_of(tmp_path / "out.pdf"))
    with pytest.raises(LabError, match="infinite"):
        run.measure(print, 1, size=float("inf"))


@pytest.mark.long
def test_two_values_of_a_parameter_are_both_kept_and_told_apart(ollama, tmp_path):
    rest = {"run_dir": "run", "host": ollama, "model": "builtin", "repeats": 1, "sweep_repeats": 0, "side_repeats": 0}
    for tokens in (3_000, 6_000):
        run_notebook(shipped("01_speedup"), tmp_path, tokens=tokens, **rest)
    run = load_run(tmp_path / "run")
    cold = run.samples[run.samples.case == "A: cold"]
    assert cold[["tokens", "parameters", "trial_status"]].to_numpy().tolist() == [
        [6_000, "tokens=6000", "shipped"],
        [3_000, "tokens=3000", "earlier"],
    ]
    # Verdicts, figures and comparisons rest on the later one alone.
    assert run.outcomes["speedup"].tokens == pytest.approx(6_000, rel=0.01)
    assert comparison.quantities(run)["Cold read"].values == [cold.seconds.iloc[0]]
    assert len(plots.cases(run.samples).lines[0].get_xdata()) == (run.samples.tokens == 6_000).sum()
    pyplot.close("all")

    shown = run_notebook(shipped("01_speedup"), tmp_path, run_dir="run", tokens=3_000)
    assert "0 trials measured, 1 read from disk" in shown
    statuses = load_run(tmp_path / "run").samples.groupby("tokens").trial_status.first()
    assert statuses.to_dict() == {3_000: "shipped", 6_000: "earlier"}


@pytest.mark.long
def test_a_number_that_a_trial_takes_from_the_notebook_is_a_parameter_but_edited_code_is_not(ollama, tmp_path):
    def measured_with(tokens, case):
        def cold_read(trial):
            trial.ask(case, trial.fresh_prompt(tokens), QUESTION)

        run = open_run("20_mine", "Mine", tmp_path / "run", host=ollama, model="builtin")
        run.measure(cold_read, 1)
        return sorted(load_run(tmp_path / "run").samples.parameters)

    try:
        assert measured_with(300, "cold") == ["tokens=300"]
        assert measured_with(600, "cold") == ["tokens=300", "tokens=600"]
        assert measured_with(600, "renamed") == ["tokens=600"]
    finally:
        open_run("20_mine", "Mine")  # opening again lets go of the server


def edited_copy(workspace, name):
    notebook = shipped("01_speedup")
    for cell in notebook.cells:
        cell.source = cell.source.replace('ask_hits("B: repeated", system', 'ask("B: repeated", "Y" + system')
        cell.source = cell.source.replace("\ntokens: int = None", "\ntokens = 3000").replace(
            "\nrepeats: int = None", "\nrepeats = 1"
        )
        cell.source = cell.source.replace("_repeats: int = None", "_repeats = 0")
    (workspace / "notebooks").mkdir(exist_ok=True)
    nbformat.write(notebook, workspace / "notebooks" / f"{name}.ipynb")
    return workspace / "notebooks" / f"{name}.ipynb"


@pytest.mark.long
def test_an_edited_copy_of_a_notebook_is_a_section_of_its_own(ollama, tmp_path):
    edited_copy(tmp_path, "01_speedup-Copy1")
    labutils("study", "--host", ollama, *SMALL, "--repeats", "1", "--only", "01", "--run", "run", cwd=tmp_path)
    run = load_run(tmp_path / "run")
    ours, theirs = (run.findings[name].claims["speedup"].measured for name in ("01_speedup", "01_speedup-Copy1"))
    assert theirs < 3 and run.outcomes["speedup"].measured == ours > 10
    assert len(comparison.quantities(run)["Repeated prompt"].values) == 1
    first, *rest = pages_of(tmp_path / "run/report.pdf")
    assert run.outcomes["speedup"].estimate.text("×") in first and "Copy1" not in first
    assert "(your notebook 01_speedup-Copy1)" in " ".join(rest) and "nowhere else" in " ".join(rest)

    # The same by hand, where nothing but the file's name tells it from the original.
    original = (tmp_path / "run/findings/01_speedup.json").read_bytes()
    paths.use_this_python()
    command = [sys.executable, "-m", "papermill", edited_copy(tmp_path, "01_speedup (2)"), "out.ipynb"]
    given = ["-p", "run_dir", "run", "-p", "host", ollama]
    subprocess.run([*command, *given], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "run/findings/01_speedup.json").read_bytes() == original
    assert load_run(tmp_path / "run").findings["01_speedup (2)"].claims["speedup"].measured < 3


@pytest.mark.parametrize(
    ("file", "given", "filed_under"),
    [
        ("01_speedup-Copy1.ipynb", "01_speedup", "01_speedup-Copy1"),
        ("Untitled.ipynb", "01_speedup", "Untitled"),
        ("20_mine copy.ipynb", "20_mine", "20_mine copy"),
        ("Untitled.ipynb", "20_mine", "20_mine"),
    ],
)
def test_in_jupyterlab_a_copy_is_known_by_its_file_name(mine, monkeypatch, file, given, filed_under):
    monkeypatch.setattr(sys.modules["__main__"], "__session__", f"/somewhere/notebooks/{file}", raising=False)
    run = open_run(given, "A title", mine)
    run.judge("speedup", [1.0])
    run.finish()
    saved = load_run(mine)
    assert saved.findings[filed_under].claims["speedup"].measured == 1
    assert saved.outcomes["speedup"] == load_run(REFERENCE).outcomes["speedup"]


@pytest.mark.server
@pytest.mark.long
def test_a_run_continues_with_a_model_whose_name_holds_the_users(tmp_path):
    alice = {"USER": "alice", "LOGNAME": "alice"}
    with servers.ollama(tmp_path / "home") as url:
        client = client_for(Address(url))
        made = client.create("tuned", {"template": builtin_model.GO_TEMPLATE}, servers.builtin_gguf().read_bytes())
        client.http.send("POST", f"{url}/api/copy", {"source": made, "destination": "alice/tuned"})
        recipe = {"model": "bob/tuned", "from": made, "system": "Another model that the stored name could stand for."}
        client.http.send("POST", f"{url}/api/create", recipe | {"stream": False})

        def study(*more, env=alice):
            labutils("study", "--host", url, "--run", "run", *more, cwd=tmp_path, env=env)

        study("--model", "alice/tuned", "--depth-model", "alice/tuned", "--depth", "2000", "--only", "setup")
        study("--only", "depth")  # a model that was named before, and not used yet
        study("--only", "setup", env={})  # the same, after the account was renamed
    models = load_run(tmp_path / "run").manifest.models
    assert models["main"].digest == models["depth"].digest and models["main"].name == "[name]/tuned"
    assert not [name for name, content in contents(tmp_path / "run").items() if b"alice" in content]
