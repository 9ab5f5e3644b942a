"""The study, end to end, on real servers."""

import getpass
import os
import re
import shutil
import socket
import subprocess
import sys
import zipfile

import nbformat
import papermill
import pytest

from labutils import load_run, tables
from labutils.analysis.claims import published
from labutils.common import paths
from labutils.measure.calibration import count_tokens
from labutils.measure.trial import Trial
from labutils.prompts import QUESTION
from labutils.servers.server import ServerOptions, open_connection
from labutils.study import notebooks
from support import servers
from support.commands import SMALL, claims_of, labutils, pages_of, write_notebook

pytestmark = pytest.mark.server

HEADLINES = ["speedup", "head-break", "depth-128k", "prefill-2.7x"]


def test_every_notebook_runs_and_every_claim_has_a_row(finished_run):
    by_default = [name for name in notebooks.discover() if name != "12_my_prompt"]
    assert sorted(file.stem for file in (finished_run / "notebooks").iterdir()) == by_default
    assert all(step.seconds for step in load_run(finished_run).manifest.plan.values())  # every dry run worked
    claims = claims_of(finished_run)
    assert list(claims) == list(published().claims)
    for claim in claims.values():
        assert {"id", "verdict", "published", "measured", "low", "high", "evidence"} <= claim.keys()
        if claim["verdict"] == "not_measured":
            assert claim["measured"] is None and claim["notes"]
        else:
            assert claim["low"] <= claim["measured"] <= claim["high"] and claim["evidence"] == "live"
    for name in ["count-unchanged", "duration-only-signal", "ollama-no-count"]:
        assert claims[name]["measured"] == claims[name]["published"]
    assert claims["speedup"]["measured"] > 10 and claims["speedup"]["below_scale"]
    assert claims["speedup"]["verdict"] != "reproduced"
    assert claims["advice"]["n"] == 2
    for name in ["effort-change", "template-innocent", "tool-change", "depth-rate", "change-risk"]:
        assert claims[name]["verdict"] == "not_measured" and "To measure it" in claims[name]["notes"][0]
    assert claims["energy-2x"]["verdict"] == "not_measured" or load_run(finished_run).manifest.meter


def test_prompts_have_the_sizes_and_hit_rates_asked_for(finished_run):
    run = load_run(finished_run)
    cases = run.experiment("cases_a_to_e")
    assert cases.trial.nunique() == 2 and cases.prompt_tokens.between(2970, 3030).all()
    assert cases.cached_reported.isna().all()  # unknown on Ollama 0.24, never 0
    depth = run.experiment("grow_and_break")
    assert depth.step.max() == 16 and (depth.case == "head break").sum() == 3
    assert depth.prompt_tokens.max() == pytest.approx(9000, rel=0.01)
    turns = depth[depth.case == "normal turn"]
    assert (turns.prompt_tokens - turns.cached_expected).between(355, 375).all()
    rates = tables.conversation_totals(run.experiment("three_conversations")).groupby("case").hit_rate.median()
    assert rates.to_dict() == pytest.approx(
        {"appends only": 0.97, "rewrites": 0.92, "two head breaks": 0.92}, abs=0.003
    )


def test_each_way_of_breaking_is_seen_to_break_and_each_fix_to_append(finished_run):
    run = load_run(finished_run)
    late = run.experiment("broken_and_fixed").query("turns == 10")
    assert late[late.case == "broken"].broke.all() and late.way.nunique() == 11
    costs = tables.broken_against_fixed(late)
    assert (
        costs.tokens["time at the head"] > costs.tokens["tool added last"] > costs.tokens["plan reminder removed"] > 0
    )
    assert costs.seconds["date changed"] > 2 * late[late.case == "fixed"].seconds.median()
    assert "effort" not in str(run.findings["07_break_causes"].items["table"].rows)  # that is up to our own template
    events = run.experiment("only_appending").groupby("case").broke.sum()
    assert events["append"] == 0 and events["a late system message"] == 2


def test_with_no_agents_or_traces_the_reference_tables_are_shown_as_such(finished_run):
    findings = load_run(finished_run).findings
    for name in ("08_real_agents", "09_real_traces"):
        said = [item.text for item in findings[name].items.values()]
        assert sum("from the reference run" in text for text in said) == 1
        assert not any(outcome.estimate for outcome in findings[name].claims.values())
    assert not (finished_run / "derived").exists()


def test_page_one_has_the_headlines_and_owns_up_to_the_model_and_scale(finished_run):
    first, *rest = pages_of(finished_run / "report.pdf")
    headlines = [published().claims[name].statement[:30] for name in HEADLINES]
    for words in [*headlines, "built-in model", "DOWNLOAD=1", "below the article", "Ollama 0.", "What to do"]:
        assert words in first
    assert all(name in "".join(rest).replace(" ", "") for name in published().claims)
    assert (
        b"/Subtype /Image" not in (pdf := (finished_run / "report.pdf").read_bytes()) and b"/Subtype/Image" not in pdf
    )


def test_no_file_names_a_person_machine_or_key(finished_run, ollama):
    private = ["planteduser", "sk-planted-key", "planted-header", str(finished_run.parent), ollama[7:]]
    texts = {file: file.read_text() for file in finished_run.rglob("*.*") if file.suffix not in (".pdf", ".png")}
    texts["pdf"] = " ".join(pages_of(finished_run / "report.pdf"))
    assert len(texts) > 20
    assert [(name, word) for name, text in texts.items() for word in private if word in text] == []
    assert not re.search(rf"\b({socket.gethostname()}|{getpass.getuser()})\b", texts["pdf"])


def test_a_finished_notebook_replays_with_no_server(run_copy):
    before = (run_copy / "trials.jsonl").read_bytes()
    executed = run_copy / "notebooks" / "02_prefix_break.ipynb"
    paths.use_this_python()
    papermill.execute_notebook(executed, None, cwd=executed.parent, progress_bar=False)
    assert (run_copy / "trials.jsonl").read_bytes() == before
    assert load_run(run_copy).outcomes["head-break"].measured == claims_of(run_copy)["head-break"]["measured"]


def test_a_notebook_runs_by_hand(ollama, tmp_path):
    before = servers.model_names(ollama)
    parameters = {"host": ollama, "model": "builtin", "tokens": 1000, "repeats": 1, "sweep_repeats": 0}
    paths.use_this_python()
    source = notebooks.discover()["05_cache_visibility"]
    papermill.execute_notebook(source, None, parameters, cwd=tmp_path, progress_bar=False)
    (folder,) = (tmp_path / "data" / "runs").iterdir()
    assert load_run(folder).experiment("three_requests").endpoint.nunique() == 2
    assert servers.model_names(ollama) == before


@pytest.mark.long
def test_the_manuals_papermill_commands_work(ollama, tmp_path):
    manual = (servers.ROOT / "docs/notebooks.md").read_text()
    sweep = re.search(r"^    for tokens in .*?^    done", manual, re.MULTILINE | re.DOTALL)[0]
    (tmp_path / ".venv").symlink_to(sys.prefix)
    shutil.copytree(servers.ROOT / "notebooks", tmp_path / "notebooks")
    quicker = sweep.replace("2000 4000 8000", "2000 4000").replace("-p sweep", "-p repeats 1 -p sweep")
    subprocess.run(["bash", "-ec", quicker], cwd=tmp_path, env=os.environ | {"OLLAMA_HOST": ollama}, check=True)
    code = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1] + "print(sorted(set(samples.tokens)))"
    assert labutils(python=["-c", code], cwd=tmp_path).stdout == "[2000, 4000]\n"


def test_progress_never_speaks_of_reading_less_than_one_token(ollama):
    with open_connection(ServerOptions(ollama, model="builtin")) as unsized:
        connection, announced = unsized.sized_for(1_000), []
        trial = Trial(connection, count_tokens(connection))
        connection.announce = lambda case, cached, total: announced.append((case, total - cached))
        system = trial.fresh_prompt(1_000)
        trial.ask("cold", system, QUESTION)
        trial.ask("repeated", system, QUESTION)
    assert dict(announced)["repeated"] == 1 and dict(announced)["cold"] > 900


@pytest.mark.long
def test_the_documented_experiment_joins_the_study_and_a_failing_one_costs_only_itself(ollama, tmp_path):
    (code,) = re.findall(
        r"```python\n(from labutils import open_run.*?)```", (servers.ROOT / "docs/experiments.md").read_text(), re.S
    )
    hostile = '#read("/etc/passwd") $x$ <b>bold</b> =1+1'
    code += (
        f"\nimport pandas\nrun.say('odd', {hostile!r})\nrun.table('cells', pandas.DataFrame({{'a': ['=1+1']}}), 'c')"
    )
    write_notebook(tmp_path, "21_mine", code)
    write_notebook(tmp_path, "20_broken", "from labutils import open_run\nopen_run('x', 'X', run_dir)\n1 / 0")
    write_notebook(tmp_path, "22_unrelated", "open('ran', 'w')")
    only = ["--only", "broken,mine", "--run", "run"]
    done = labutils("study", "--host", ollama, *SMALL, *only, cwd=tmp_path, expect=1)
    assert "ZeroDivisionError" in done.stderr
    first, *rest = pages_of(tmp_path / "run/report.pdf")
    assert "20_broken is missing" in first and "ZeroDivisionError" in first
    assert "A trailing space" in first and "not measured" not in first and hostile in " ".join([first, *rest])
    assert "'=1+1" in (tmp_path / "run/tables/21_mine-cells.csv").read_text()
    assert "<b>bold" not in str(nbformat.read(tmp_path / "run/notebooks/21_mine.ipynb", 4).cells[-1].outputs)
    assert "no notebook" in labutils("study", "--only", "unrelated", cwd=tmp_path, expect=1).stderr


@pytest.mark.long
def test_the_study_runs_on_a_pretrained_model(ollama, tmp_path):
    servers.import_smollm(ollama)
    sizes = ["--tokens", "600", "--repeats", "1", "--only", "prefix_break"]
    labutils("study", "--host", ollama, "--model", servers.SMOLLM, *sizes, "--run", "run", cwd=tmp_path)
    claims = claims_of(tmp_path / "run")
    assert claims["rewarm"]["measured"] > 5 and claims["head-break"]["measured"] > 0.5
    assert load_run(tmp_path / "run").experiment("cases_a_to_e").prompt_tokens.between(590, 610).all()
    assert "built-in model" not in pages_of(tmp_path / "run/report.pdf")[0]

    too_long = labutils(
        "study", "--host", ollama, "--model", servers.SMOLLM, "--tokens", "13220", cwd=tmp_path, expect=1
    )
    assert "context is 8,192" in too_long.stderr


@pytest.mark.long
def test_the_headlines_hold_on_llama_server_and_its_counts_match_ours(tmp_path):
    with servers.llama_server(servers.builtin_gguf()) as url:
        sizes = ["--tokens", "6000", "--depth", "24000", "--repeats", "1"]
        labutils("study", "--host", url, *sizes, "--only", "1,2,3,6", "--run", "run", cwd=tmp_path)
        # By hand, to leave out its sweep, which takes minutes here.
        parameters = {"run_dir": str(tmp_path / "run"), "host": url, "repeats": 1, "sweep_repeats": 0}
        paths.use_this_python()
        papermill.execute_notebook(notebooks.discover()["04_prefill_cost"], None, parameters, progress_bar=False)
    run = load_run(tmp_path / "run")
    least = {"speedup": 10, "head-break": 0.6, "depth-128k": 15, "prefill-2.7x": 2}
    assert {name: run.outcomes[name].measured > bound for name, bound in least.items()} == dict.fromkeys(least, True)
    assert run.outcomes["prefill-2.7x"].verdict == "same_effect"
    assert abs(tables.depth_steps(run.samples).prediction_error.iloc[-1]) < 0.25
    assert run.outcomes["count-unchanged"].verdict == "not_measured" and run.manifest.models["main"].builtin
    for name in ["cases_a_to_e", "grow_and_break", "three_conversations"]:
        samples = run.experiment(name)
        assert (samples.cached_reported - samples.cached_expected).abs().max() <= 8
    assert run.experiment("beside_a_stream").query("case == 'miss'").stream_s_per_token.notna().all()


def test_an_edit_of_the_articles_prompt_lands_where_the_server_then_resumes():
    with servers.llama_server(servers.builtin_gguf()) as url, open_connection(ServerOptions(url)) as unsized:
        connection = unsized.sized_for(3_000)
        trial = Trial(connection, count_tokens(connection))
        texts = [trial.fresh_prompt(3_000, article=True), QUESTION]
        trial.ask("cold", *texts)
        for at_token in (2_700, 1_500, 600):
            texts = trial.edit(texts, at_token)
            sample = trial.ask("edited", *texts)
            assert [sample.cached_reported, sample.cached_expected] == pytest.approx([at_token] * 2, abs=12)


@pytest.mark.long
def test_through_v1_nothing_is_cut_and_the_clock_is_the_callers(ollama, tmp_path):
    before = servers.model_names(ollama)
    sizes = ["--model", "builtin", "--tokens", "6000", "--repeats", "1", "--only", "speedup"]
    labutils("study", "--host", f"{ollama}/v1", *sizes, "--run", "run", cwd=tmp_path)
    samples = load_run(tmp_path / "run").experiment("cases_a_to_e")
    assert samples.prompt_tokens.between(5940, 6060).all() and (samples.clock == "caller").all()
    assert "time to first token" in pages_of(tmp_path / "run/report.pdf")[0]
    assert servers.model_names(ollama) == before


def test_the_wheel_carries_what_the_study_needs(ollama, tmp_path):

    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, servers.ROOT], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    env = {"PYTHONPATH": str(tmp_path / "site")}
    where = labutils(
        python=["-c", "from labutils.common import paths; print(paths.bundled(''))"], cwd=tmp_path, env=env
    )
    assert where.stdout.strip() == str(tmp_path / "site/labutils/bundled")
    labutils("report", cwd=tmp_path, env=env)
    labutils("study", "--host", ollama, *SMALL, "--only", "setup", cwd=tmp_path, env=env)
    assert len(list((tmp_path / "reports").glob("*.pdf"))) == 2
