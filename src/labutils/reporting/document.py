"""What a report is made of. The PDF and the HTML page are two layouts of one such document.

All text is data, in spans with a style, so nothing that a user wrote can act as markup in either.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec
from markdown_it import MarkdownIt
from markdown_it.token import Token

Style = Literal["plain", "strong", "emphasis", "code", "note", "verdict"]  # a note is small, on a line of its own


class Span(msgspec.Struct):
    text: str
    style: Style = "plain"


Text = list[Span]


class Element(msgspec.Struct, tag_field="kind", tag=str.lower):
    pass


class Heading(Element):
    text: str
    level: int = 1


class Paragraph(Element):
    spans: Text
    small: bool = False


class Bullets(Element):
    entries: list[Text]


class Callout(Element):
    lines: list[str]
    tone: Literal["notice", "problem"]


class Command(Element):
    text: str


class Figure(Element):
    file: str
    caption: Text


class Table(Element):
    header: list[str]
    rows: list[list[Text]]
    widths: list[float] = []  # shares of the page, for a table of words. A table of numbers takes what it needs.
    caption: Text = []


class Segment(msgspec.Struct):
    share: float  # of the row's width
    fill: Literal["cached", "read", "changed", "published", "measured", "none"]
    text: str = ""


class Bar(msgspec.Struct):
    label: str
    segments: list[Segment]
    value: str


class BarGroup(msgspec.Struct):
    title: Text
    bars: list[Bar]
    aside: Text = []


class Chart(Element):
    """Bars that are laid out like text, so that they stay readable on a phone."""

    groups: list[BarGroup]
    caption: Text


@dataclass
class Document:
    title: str
    elements: list[Element] = field(default_factory=list)
    drawings: dict[str, bytes] = field(default_factory=dict)  # SVG files, by name
    _numbered: Counter[str] = field(default_factory=Counter)

    def add(self, *elements: Element) -> None:
        self.elements += elements

    def heading(self, text: str, level: int = 1) -> None:
        self.add(Heading(text, level))

    def say(self, text: str, small: bool = False) -> None:
        self.add(Paragraph([Span(text)], small))

    def callout(self, lines: Iterable[str], tone: Literal["notice", "problem"]) -> None:
        lines = list(lines)
        if lines:
            self.add(Callout(lines, tone))

    def figure(self, svg: bytes, caption: str) -> None:
        file = f"{len(self.drawings)}.svg"
        self.drawings[file] = svg
        self.add(Figure(file, self.caption("Figure", caption)))

    def table(self, rows: Sequence[Sequence[str]], caption: str = "") -> None:
        """Add a table of numbers, whose first row is its header."""
        cells = [[[Span(cell)] for cell in row] for row in rows[1:]]
        self.add(Table(list(rows[0]), cells, caption=self.caption("Table", caption) if caption else []))

    def caption(self, kind: str, text: str) -> Text:
        self._numbered[kind] += 1
        return [Span(f"{kind} {self._numbered[kind]}. ", "strong"), Span(text)]

    def markdown(self, source: str, small: bool = False) -> None:
        """Add paragraphs, headings, lists, code and tables. A link keeps its words, and HTML stays text."""
        tokens = MarkdownIt("commonmark", {"html": False}).enable("table").parse(source)
        within: list[Token] = []
        for token in tokens:
            if token.nesting == 1:
                within.append(token)
                if token.tag == "table":
                    self.add(Table([], []))
            elif token.nesting == -1:
                within.pop()
            elif token.type == "inline":
                self._place(_spans(token), within, small)
            elif token.content:
                self.add(Command(token.content.rstrip()))

    def _place(self, spans: Text, within: list[Token], small: bool) -> None:
        tags, last = [token.tag for token in within], self.elements[-1] if self.elements else None
        words = "".join(span.text for span in spans)
        if tags[-1].startswith("h"):
            self.heading(words, level=2)
        elif isinstance(last, Table) and tags[-1] == "th":
            last.header.append(words)
            last.widths.append(1)
        elif isinstance(last, Table) and tags[-1] == "td":
            if not last.rows or len(last.rows[-1]) == len(last.header):
                last.rows.append([])
            last.rows[-1].append(spans)
        elif "li" in tags and isinstance(last, Bullets):
            last.entries.append(spans)
        elif "li" in tags:
            self.add(Bullets([spans]))
        else:
            self.add(Paragraph(spans, small))


def _spans(inline: Token) -> Text:
    styles: dict[str, Style] = {"strong": "strong", "em": "emphasis"}
    spans: Text = []
    style: Style = "plain"
    for token in inline.children or []:
        if token.tag in styles:
            style = styles[token.tag] if token.nesting == 1 else "plain"
        elif token.type == "code_inline":
            spans.append(Span(token.content, "code"))
        elif token.type.endswith("break"):
            spans.append(Span(" "))
        elif token.content:
            spans.append(Span(token.content, style))
    return spans
