"""Opening, reporting and comparing runs, whole or damaged."""

import json
import re
import shutil
import zipfile

import pandas as pd
import pytest
from matplotlib import pyplot

from labutils import load_run, plots
from labutils.common.errors import LabError
from labutils.reporting import comparison
from labutils.runs import run_folder
from labutils.runs.conditions import Conditions
from labutils.runs.samples import DRIFT_PROBE, SAMPLE_COLUMNS
from labutils.traffic.audit.auditor import audit
from support.commands import claims_of, labutils, pages_of
from support.runs import REFERENCE, contents, own_copy_of_the_reference
from support.servers import ROOT


@pytest.fixture
def saved(tmp_path):
    return own_copy_of_the_reference(tmp_path / "saved")


def zipped(folder, target):
    """As macOS's Finder does it, and with a member that tries to leave the folder."""
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder.parent))
        archive.writestr(f"__MACOSX/{folder.name}/._run.json", b"\0")
        archive.writestr("../escaped.py", "raise SystemExit")
    return target


def test_a_zip_opens_as_its_folder_does_and_nothing_is_unpacked(saved, tmp_path):
    archive = zipped(saved, tmp_path / "friend.zip")
    pd.testing.assert_frame_equal(load_run(archive).samples, load_run(saved).samples)
    labutils("report", archive, cwd=tmp_path)
    labutils("report", saved, "--out", "folder.pdf", cwd=tmp_path)
    assert pages_of(tmp_path / "reports/friend.pdf") == pages_of(tmp_path / "folder.pdf")
    assert not list(tmp_path.parent.rglob("escaped.py"))
    archive.write_bytes(archive.read_bytes()[:-200])
    with pytest.raises(LabError, match="whole zip"):
        load_run(archive)


def drop_line(text):
    return "".join(
        line for line in text.splitlines(keepends=True) if '"cases_a_to_e"' not in line or '"repeat":0' in line
    )


DAMAGE = {
    "a lost line": ("trials.jsonl", drop_line),
    "an edited number": (
        "trials.jsonl",
        lambda text: re.sub(r'("cases_a_to_e".*?"A: cold".*?"prefill_s":)', r"\g<1>9", text, count=1),
    ),
    "a cut-off file": ("trials.jsonl", lambda text: text[: text.rindex('"cases_a_to_e"')]),
    "no trials": ("trials.jsonl", None),
    "cut-off findings": ("findings/01_speedup.json", lambda text: text[:100]),
    "an edited finding": ("findings/01_speedup.json", lambda text: text.replace('"measured": ', '"measured": 9', 1)),
    "no findings": ("findings/01_speedup.json", None),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_and_never_changes_a_number(saved, capsys, damage):
    whole = load_run(saved)
    name, change = DAMAGE[damage]
    file = saved / name
    file.write_text(change(file.read_text())) if change else file.unlink()
    run = load_run(saved)
    assert "01_speedup is missing" in capsys.readouterr().out
    assert run.outcomes["speedup"].verdict == "not_measured" and "lengths_swept" not in set(run.samples.experiment)
    assert all(outcome.measured in (None, whole.outcomes[name].measured) for name, outcome in run.outcomes.items())


def test_line_endings_and_blank_lines_change_nothing(saved):
    whole = load_run(saved).samples
    file = saved / "trials.jsonl"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    pd.testing.assert_frame_equal(load_run(saved).samples, whole)


def test_a_newer_format_or_no_manifest_is_refused(saved):
    (saved / "run.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(LabError, match=r"format 3.*Upgrade"):
        load_run(saved)
    (saved / "run.json").unlink()
    with pytest.raises(LabError, match=r"no run\.json"):
        load_run(saved)


def test_a_missing_figure_is_named_in_the_report(saved, tmp_path):
    (saved / "figures/03_depth-curve.svg").unlink()
    labutils("report", saved, "--out", "out.pdf", cwd=tmp_path)
    assert "03_depth-curve.svg is gone" in pages_of(tmp_path / "out.pdf")[0]


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_each_format_opens_whole(version):
    """The zips are frozen: every later release must read them."""
    archive = ROOT / f"tests/data/format-{version}.zip"
    run = load_run(archive)
    stored = json.loads((run.folder / "claims.json").read_text())
    assert run.manifest.format == version and not run.missing and len(run.findings) == 10
    assert len(run.requests) == len((run.folder / "tables/samples.csv").read_text().splitlines()) - 1
    for claim in stored:
        assert (run.outcomes[claim["id"]].verdict, run.outcomes[claim["id"]].measured) == (
            claim["verdict"],
            claim["measured"],
        )


def test_a_recording_of_format_1_opens_whole():
    """This file is frozen too."""
    found = audit([ROOT / "tests/data/recording-1.jsonl"])
    assert [(turn.outcome, turn.cause) for turn in found.turns] == [
        ("start", None),
        ("append", None),
        ("break", "effort"),
    ]
    assert not found.notices and all(turn.sized_by == "scaled" and turn.seconds for turn in found.turns)


def test_with_no_run_of_ones_own_the_report_is_the_references(tmp_path):
    labutils("report", cwd=tmp_path)
    assert pages_of(tmp_path / "reports/reference.pdf") == pages_of(ROOT / "reports/reference.pdf")
    files = [*REFERENCE.rglob("*"), ROOT / "reports/reference.pdf"]
    assert sum(file.stat().st_size for file in files) < 5_000_000
    assert claims_of(REFERENCE)["depth-128k"]["tokens"] > 128_000


def test_every_column_is_documented(finished_run):
    manual = (ROOT / "docs/formats.md").read_text()
    run = load_run(finished_run)
    assert set(SAMPLE_COLUMNS) <= set(run.samples)
    assert [
        name
        for name in [*run.samples, *load_run(REFERENCE).samples, *run.left_out, *run.claims]
        if f"`{name}`" not in manual
    ] == []


@pytest.mark.parametrize("name", plots.__all__)
def test_every_plot_takes_a_whole_run_and_an_axes(name):
    samples = load_run(REFERENCE).samples
    renamed = samples.assign(experiment=samples.experiment.str.upper())  # a figure knows no trial function by name
    figure, ax = pyplot.subplots()
    assert getattr(plots, name)(renamed, ax=ax) is ax
    assert ax.lines and ax.get_xlabel() and re.search(r"\d", ax.get_title("left"))
    pyplot.close(figure)


def test_a_comparison_gives_intervals_and_says_what_else_differs(finished_run, tmp_path):
    twin = shutil.copytree(REFERENCE, tmp_path / "twin")
    labutils("report", REFERENCE, zipped(twin, tmp_path / "twin.zip"), "--out", "same.pdf", cwd=tmp_path)
    same = " ".join(pages_of(tmp_path / "same.pdf"))
    assert "could not be seen" in same and "no clear difference" in same and "95% interval" in same
    labutils("report", REFERENCE, finished_run, twin, "--out", "three.pdf", cwd=tmp_path)
    three = " ".join(pages_of(tmp_path / "three.pdf"))
    assert "smollm2" in three and "measured at different sizes" in three and "too few trials" in three


def test_a_planted_slowdown_is_recovered():
    cold = comparison.quantities(load_run(REFERENCE))["Cold read"]
    slower = comparison.Measured([3 * value for value in cold.values], "s", cold.tokens)
    change, unit = comparison.difference(slower, cold)
    assert unit == "×" and 1 < change.low <= 3 <= change.high and change.value == pytest.approx(3)


@pytest.mark.parametrize("copy", ["01_speedup 2", "01_speedup copy", "Copy of 01_speedup"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_copy_of_a_findings_file_is_ignored_and_named(tmp_path, capsys, version, copy):
    zipfile.ZipFile(ROOT / f"tests/data/format-{version}.zip").extractall(tmp_path)
    folder = next(tmp_path.rglob("run.json")).parent
    whole = load_run(folder)
    shutil.copy(folder / "findings/01_speedup.json", folder / f"findings/{copy}.json")
    run = load_run(folder)
    assert f"findings/{copy}.json is a copy of findings/01_speedup.json" in capsys.readouterr().out
    assert run.findings == whole.findings and not run.missing
    assert comparison.quantities(run) == comparison.quantities(whole)
    pd.testing.assert_frame_equal(run.samples, whole.samples)


def test_a_report_replaces_nothing_but_a_report(saved, tmp_path):
    zipped(saved, tmp_path / "run.zip")
    shutil.copy(tmp_path / "run.zip", tmp_path / "misnamed.pdf")
    shutil.copy(tmp_path / "run.zip", tmp_path / "misnamed.html")
    (tmp_path / "folder.pdf").mkdir()
    recording = ROOT / "tests/data/recording-1.jsonl"
    before = contents(tmp_path)
    for arguments, message in [
        (["report", "run.zip", "--out", "run.zip"], "must end in .pdf"),
        (["report", "saved", "--out", "saved/trials.jsonl"], "must end in .pdf"),
        (["report", "saved", "--out", "misnamed.html"], "is not a report"),
        (["report", "saved", "--out", "report.docx"], "must end in .pdf or .html"),
        (["report", "saved", "--out", "."], "is a folder"),
        (["report", "saved", "saved", "--out", "misnamed.pdf"], "is not a report"),
        (["audit", recording, "--report", "misnamed.pdf"], "is not a report"),
        (["audit", recording, "--report", "folder.pdf"], "is a folder"),
    ]:
        (line,) = labutils(*arguments, cwd=tmp_path, expect=1).stderr.splitlines()
        assert message in line
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("slower", "warns"), [(1.0, False), (2.0, True)])
def test_a_probe_that_got_slower_gives_a_warning_of_drift(saved, tmp_path, slower, warns):
    attempts, _ = run_folder.read_trials(saved)
    probe = next(trial for trial in attempts.values() if trial.experiment == DRIFT_PROBE)
    probe.parameters["tokens"] += 1  # so that these two are compared with each other alone
    probe.conditions = Conditions()
    for number, seconds in enumerate([0.2, 0.2 * slower]):
        probe.key = f"{DRIFT_PROBE}-planted{number}"
        for sample in probe.samples:
            sample.reply.prefill_s = seconds
        run_folder.append_trial(saved, probe)
    labutils("report", saved, "--out", "out.pdf", cwd=tmp_path)
    assert ("Drift: one fixed read took up to 2.0× as long" in pages_of(tmp_path / "out.pdf")[0]) == warns
