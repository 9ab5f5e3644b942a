"""Compiles a PDF with Typst. Every string reaches the template as data, so no text can act as markup."""

import tempfile
from pathlib import Path
from typing import Any

import msgspec

from labutils.common import paths
from labutils.common.errors import LabError


def compile_pdf(template: str, content: dict[str, Any], figures: dict[str, bytes]) -> bytes:
    """Return the PDF. It is compiled in a folder of its own, which is all that the template or a figure can read."""
    import typst  # only a command that writes a PDF should wait for this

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


def check_target(target: Path) -> None:
    """Refuse a place where a report would replace something that is not a PDF."""
    if target.is_dir():
        raise LabError(f"{target} is a folder. Give the report's file name, such as {target / 'report.pdf'}.")
    if target.suffix.lower() != ".pdf":
        raise LabError(f"A report is a PDF, so its name must end in .pdf, which {target} does not.")
    if target.is_file():
        with target.open("rb") as existing:
            if existing.read(5) not in (b"", b"%PDF-"):
                raise LabError(f"{target} exists and is not a PDF, so it is not replaced. Give another name.")
