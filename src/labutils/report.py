"""The PDF. Every string reaches the template as data, so no text can act as markup."""

import math
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import typst

from labutils import paths, store, wording
from labutils.claims import Band, published
from labutils.errors import LabError
from labutils.results import SavedRun
from labutils.stats import written

FOUND = ("reproduced", "same_effect")


def compile_pdf(template: str, content: dict[str, Any], figures: dict[str, bytes]) -> bytes:
    """Compiled in a folder of its own, which is all that the template or a figure can read."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for file in paths.bundled("reports/template").glob("*.typ"):
            (root / file.name).write_bytes(file.read_bytes())
        for name, drawing in figures.items():
            (root / name).write_bytes(drawing)
        (root / "content.json").write_bytes(msgspec.json.encode(content))
        try:
            return typst.compile(str(root / f"{template}.typ"), root=scratch)
        except typst.TypstError as error:
            raise LabError(f"The PDF could not be built, probably from a damaged figure: {error}") from None


def headlines(run: SavedRun) -> list[dict[str, str]]:
    return [wording.claim_row(run.outcomes[name]) for name, claim in published().claims.items() if claim.headline]


def _rule(claim_id: str) -> str:
    claim = published().claims[claim_id]

    def bounds(band: Band) -> str:
        limits = {name: value for name, value in msgspec.structs.asdict(band).items() if math.isfinite(value)}
        return " and ".join(f"{name.replace('_', ' ')} {written(value, claim.unit)}" for name, value in limits.items())

    bands = {
        "reproduced": claim.reproduced,
        "same effect": claim.same_effect,
        "not reproduced": claim.not_reproduced,
    }
    return "; ".join(f"{verdict}: {bounds(band)}" for verdict, band in bands.items() if band)


def study_pdf(run: SavedRun) -> bytes:
    figures: dict[str, bytes] = {}
    sections, problems = [], run.problems
    for notebook, findings in run.findings.items():
        blocks = []
        for name, block in findings.blocks.items():
            entry = msgspec.structs.asdict(block)
            if block.kind == "figure":
                file = run.folder / "figures" / Path(f"{notebook}-{name}.svg").name
                if not file.is_file():
                    problems.append(f"The figure {file.name} is gone from the run folder.")
                    continue
                entry["file"] = f"{len(figures)}.svg"
                figures[entry["file"]] = store.read_bytes(file)
            blocks.append(entry)
        if blocks:
            sections.append({"title": findings.title, "blocks": blocks})

    claims = published().claims
    outcomes = run.outcomes
    rows = {
        name: wording.claim_row(outcome) | {"article": claims[name].article, "evidence": outcome.evidence or ""}
        for name, outcome in outcomes.items()
    }
    content = {
        "facts": wording.facts(run.manifest),
        "notices": wording.model_notices(run.manifest) + run.manifest.cuts + run.progress_notices,
        "problems": problems,
        "headlines": headlines(run),
        "advice": [claim.advice for name, claim in claims.items() if claim.advice and outcomes[name].verdict in FOUND],
        "cache_failed": outcomes["speedup"].verdict == "not_reproduced",
        "sections": sections,
        "measured": [row | {"rule": _rule(name)} for name, row in rows.items() if outcomes[name].estimate],
        "unmeasured": [row for name, row in rows.items() if not outcomes[name].estimate],
        "articles": list(published().articles.values()),
        "format": run.manifest.format,
        "version": run.manifest.labutils,
    }
    return compile_pdf("study", content, figures)
