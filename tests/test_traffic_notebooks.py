"""The verdicts of notebooks 08 and 09, on real agents' recordings, the public traces and a usage log."""

import json
import shutil
import tarfile

import pytest

from labutils import load_run
from labutils.traffic.agents import survey
from support import logs, talks
from support.commands import SMALL, claims_of, labutils, pages_of
from support.data import shared
from support.runs import contents, run_notebook, shipped

# The labelled recordings' own names for our agents and scenarios.
AGENTS = {"opencode-1": "opencode1", "opencode-2": "opencode2", "pi": "pi", "omp": "omp", "dsh": "dsh"}
SCENARIOS = {
    "plain": "plain",
    "resume": "resume",
    "subagent": "subagent",
    "plan_build": "plan",
    "reread": "reread",
    "reread_nosupersede": "reread_settings",
    "mcp_add": "mcp",
    "skill_add": "skill",
    "compaction": "compaction",
}


def write_agent(folder, scenarios, **more):
    ran = {name: {"state": "ran"} for name in scenarios}
    about = {"name": folder.name, "title": folder.name.capitalize(), "version": "1", "date": "2026-10-31"}
    (folder / "agent.json").write_text(json.dumps(about | {"scenarios": ran} | more))


def as_make_agents_leaves_them(unpacked, out):
    """Returns the labels of every request, by agent and scenario."""
    labels = {}
    for prefix, agent in AGENTS.items():
        (source,) = unpacked.glob(f"recordings/{prefix}*")
        present = {ours: source / f"{theirs}.jsonl" for theirs, ours in SCENARIOS.items()}
        present = {name: file for name, file in present.items() if file.exists()}
        (out / agent).mkdir(parents=True)
        write_agent(out / agent, present)
        for name, file in present.items():
            shutil.copy(file, out / agent / f"{name}.jsonl")
            labels[agent, name] = json.loads(file.with_suffix(".labels.json").read_text())
    return labels


@pytest.mark.long
def test_the_agents_claims_are_judged_on_real_recordings(ollama, tmp_path):
    with tarfile.open(shared("recordings.tar.xz")) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    labels = as_make_agents_leaves_them(tmp_path / "unpacked", tmp_path / "data/recordings")
    sizes = ["--depth", "60000", "--only", "real_agents"]
    labutils("study", "--host", ollama, *SMALL, *sizes, "--run", "run", cwd=tmp_path)

    def breaks(agent, scenario, cause):
        return sum(label.get("cause") == cause for label in labels[agent, scenario])

    claims = claims_of(tmp_path / "run")
    follow_ups = [label["outcome"] for each in labels.values() for label in each if label["outcome"] != "start"]
    assert claims["pure-append"]["measured"] == pytest.approx(follow_ups.count("append") / len(follow_ups))
    assert claims["pure-append"]["verdict"] == "same_effect" and claims["pure-append"]["evidence"] == "recordings"
    assert claims["harmless-events"]["measured"] == 0 and claims["harmless-events"]["verdict"] == "same_effect"
    assert claims["plan-reminder"]["n"] == breaks("opencode1", "plan", "reminder_removed") > 0
    assert claims["superseded-read"]["n"] == breaks("omp", "reread", "tool_result_rewritten") > 0
    of_dsh = [label["outcome"] for (agent, _), each in labels.items() if agent == "dsh" for label in each]
    assert claims["dsh-append-only"]["measured"] == of_dsh.count("break")
    for needs_kilo in ("tool-change", "skill-change", "date-change"):
        assert claims[needs_kilo]["verdict"] == "not_measured" and claims[needs_kilo]["needs"] == "agents"
    replayed = load_run(tmp_path / "run").experiment("replay_break")
    assert len(replayed) >= 2 and replayed[replayed.case == "break"].broke.all()

    # The run stands without the recordings, and a replay takes no others in their place.
    before = contents(tmp_path / "run")
    shutil.rmtree(tmp_path / "data/recordings/omp")
    run_notebook(shipped("08_real_agents"), tmp_path, run_dir="run")
    assert contents(tmp_path / "run") == before


def test_a_failed_accounting_step_costs_no_scenario_and_a_copied_folder_counts_for_nothing(tmp_path, capsys):
    (tmp_path / "dsh").mkdir()
    talks.write(tmp_path / "dsh/plain.jsonl", talks.conversation(2))
    write_agent(tmp_path / "dsh", ["plain"], error="Against ollama: The server did not start.")
    shutil.copytree(tmp_path / "dsh", tmp_path / "dsh 2")
    scenarios = survey.AgentRecordings(tmp_path).tables()["scenarios"]
    assert scenarios[scenarios.state == "ran"][["scenario", "follow_ups"]].to_numpy().tolist() == [["plain", 3]]
    assert "dsh 2 is a copy" in capsys.readouterr().out


@pytest.mark.long
def test_a_study_judges_the_public_traces_and_a_usage_log(ollama, tmp_path):
    log, broke = logs.planted(600)
    log.to_csv(tmp_path / "usage log.csv", index=False)
    given = ["--traces", shared("claude-code-traces.tar.xz"), "--logs", "usage log.csv"]
    labutils("study", "--host", ollama, *SMALL, "--only", "real_traces", *given, "--run", "run", cwd=tmp_path)

    claims = claims_of(tmp_path / "run")
    of_traces = {name: claims[name] for name in ("depth-rate", "depth-share", "breaks-small")}
    assert {claim["evidence"] for claim in of_traces.values()} == {"traces"}
    # The first two are from an independent script's table of the traces.
    assert claims["depth-rate"]["measured"] == pytest.approx(185 / 15_751)
    assert claims["depth-share"]["measured"] == pytest.approx(0.958, abs=0.001)
    assert claims["depth-rate"]["verdict"] == "same_effect" and claims["breaks-small"]["verdict"] == "not_reproduced"

    before = log.groupby("conversation")[["tool_count", "effort"]].shift()
    follows = before.effort.notna()
    changed = follows & ((before.tool_count != log.tool_count) | (before.effort != log.effort))
    risk = broke[changed].mean() / broke[follows & ~changed].mean()
    assert claims["change-risk"]["measured"] == pytest.approx(risk) and claims["change-risk"]["evidence"] == "logs"
    assert claims["change-risk"]["verdict"] == "reproduced"
    of_dsh = log.client == "deepseek-harness"
    rates = broke[follows & ~of_dsh].mean() / broke[follows & of_dsh].mean()
    assert claims["break-rate"]["measured"] == pytest.approx(rates)

    assert "from the reference run" not in " ".join(pages_of(tmp_path / "run/report.pdf"))
    private = [b"secret-customer", str(tmp_path).encode(), b"usage log.csv"]
    assert not [name for name, content in contents(tmp_path / "run").items() for word in private if word in content]
