"""Lays a document out as a PDF, with Typst, or as one HTML page. The templates are in reports/template."""

import base64
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from labutils.common import paths
from labutils.common.errors import LabError
from labutils.reporting.document import Document

_OPENINGS = {".pdf": b"%PDF-", ".html": b"<!doctype html>"}  # how a report of each kind begins


def is_report_name(path: Path) -> bool:
    return path.suffix.lower() in _OPENINGS


def check_target(target: Path) -> None:
    """Refuse a place where a report would replace a file of another kind."""
    if target.is_dir():
        raise LabError(f"{target} is a folder. Give the report's file name, such as {target / 'report.pdf'}.")
    if not is_report_name(target):
        raise LabError(f"A report's name must end in .pdf or .html, which {target} does not.")
    if target.is_file():
        opening = _OPENINGS[target.suffix.lower()]
        with target.open("rb") as existing:
            if existing.read(len(opening)) not in (b"", opening):
                raise LabError(f"{target} exists and is not a report, so it is not replaced. Give another name.")


def render(document: Document, target: Path) -> bytes:
    """Return the document in the form that the target's suffix asks for."""
    content = {"title": document.title, "elements": msgspec.to_builtins(document.elements)}
    if target.suffix.lower() == ".html":
        return _html(content, document.drawings)
    return _pdf(content, document.drawings)


def _pdf(content: dict[str, Any], drawings: Mapping[str, bytes]) -> bytes:
    """It is compiled in a folder of its own, which is all that the template or a figure can read."""
    import typst  # only a command that writes a PDF should wait for this

    with tempfile.TemporaryDirectory() as scratch:
        template = paths.bundled("reports/template/report.typ").read_bytes()
        for name, data in {"report.typ": template, "content.json": msgspec.json.encode(content), **drawings}.items():
            Path(scratch, name).write_bytes(data)
        try:
            return typst.compile(str(Path(scratch, "report.typ")), root=scratch)
        except typst.TypstError as error:
            raise LabError(f"The PDF could not be built, probably from a damaged figure: {error}") from None


def _html(content: dict[str, Any], drawings: Mapping[str, bytes]) -> bytes:
    """Figures go in as images, in which a browser runs no script and loads nothing."""
    import jinja2

    source = paths.bundled("reports/template/report.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    images = {name: base64.b64encode(svg).decode() for name, svg in drawings.items()}
    return template.render(**content, images=images).encode()
