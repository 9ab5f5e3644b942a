"""A user's own system prompt: its sections, the values in it that may change, and requests made of it."""

import hashlib
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from labutils.clients.usage import Json
from labutils.common import paths
from labutils.common.errors import LabError
from labutils.prompts import QUESTION, filler
from labutils.runs.server_facts import ModelInfo
from labutils.traffic.audit.causes import DATE
from labutils.traffic.record.json_files import decode
from labutils.traffic.record.request_formats import PromptReader
from labutils.traffic.record.request_settings import Body

MOST_BYTES = 1_000_000
MOST_SECTIONS = 6
WORTH_MOVING = 400  # bytes that must follow a value for its place to matter
LONGEST_LINE = 300  # characters; of a longer one, only the value itself is moved
_HEADING = re.compile(r"#{1,6} |<[\w-]+>\s*$|[A-Z][A-Z ]{3,60}:?$")
_VALUES = {
    "a time": re.compile(r"(?<![\d:])\d\d?:\d\d(:\d\d)?(?![\d:])"),
    "a date": re.compile(rf"(?=\D{{0,12}}\d)(?:{DATE.pattern})", re.IGNORECASE),
    "an id": re.compile(
        r"\b(?=[a-f-]{0,40}\d)[\da-f]{8}[\da-f-]{0,56}\b|\b\w{0,20}id\W{0,2}[:=]\W{0,2}[\w-]{0,40}\d"
        r"|\b(\w{1,20}[_-]id|p?pid|u?u?id|session|request|trace|run|job|build|process)\b[:=# ]{1,3}"
        r"[\w-]{0,40}\d{3}[\w-]{0,40}",
        re.IGNORECASE,
    ),
    "a counter": re.compile(
        r"\b(turns?|steps?|count|counter|requests?|messages?|tokens?|used|left|remaining)\b[\w ]{0,12}[:=#] ?\d+",
        re.IGNORECASE,
    ),
}


@dataclass(frozen=True)
class OwnPrompt:
    lines: tuple[str, ...]
    tools: tuple[Json, ...] = ()
    moved: tuple[str, ...] = ()  # lines that stand in the user's message, and so at the very end

    @property
    def size(self) -> int:
        """In bytes."""
        return len("\n".join(self.lines).encode()) + len(msgspec.json.encode(self.tools))

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self.request)).hexdigest()[:12]

    @property
    def is_example(self) -> bool:
        return self == _example()

    def most_tokens(self, model: ModelInfo) -> int:
        return most_tokens(self.size, model)

    @property
    def request(self) -> Json:
        """The request in OpenAI's shape, with a short question."""
        messages = [
            {"role": "system", "content": "\n".join(self.lines)},
            {"role": "user", "content": "\n".join([*self.moved, QUESTION])},
        ]
        return {"messages": messages} | ({"tools": list(self.tools)} if self.tools else {})

    def sections(self) -> list[int]:
        """Return the line at which each section begins, from 0. Short sections are joined to the one before."""
        filled = [at for at, line in enumerate(self.lines) if line.strip()]
        headings = [at for at in filled if _HEADING.match(self.lines[at])]
        paragraphs = [at for at in filled if at and not self.lines[at - 1].strip()]
        starts, since = filled[:1], 0
        least = sum(map(len, self.lines)) / (MOST_SECTIONS + 2)
        allowed = set(headings if len(headings) > 1 else paragraphs or filled)
        for at in filled:
            if at in allowed and since >= least and len(starts) < MOST_SECTIONS:
                starts, since = [*starts, at], 0
            since += len(self.lines[at])
        return starts

    def changing_lines(self) -> dict[int, str]:
        """Return each line, from 0, that holds a date, time, id or counter and has much text after it."""
        found, left = {}, self.size
        for at, line in enumerate(self.lines):
            first = min(_values_in(line), key=lambda each: each[1].start(), default=None)
            if first and left - len(line[: first[1].end()].encode()) >= WORTH_MOVING:
                found[at] = first[0]
            left -= len(line.encode()) + 1
        return found

    def edited(self, line: int) -> "OwnPrompt":
        """Return it with one character before that line."""
        return replace(self, lines=(*self.lines[:line], f"X{self.lines[line]}", *self.lines[line + 1 :]))

    def with_a_tool_edited(self) -> "OwnPrompt":
        first = self.tools[0]["function"]
        edited = {"type": "function", "function": first | {"description": f"X{first['description']}"}}
        return replace(self, tools=(edited, *self.tools[1:]))

    def with_values_changed(self) -> "OwnPrompt":
        """Return it as the next request would have it, if every such value changed."""
        changing = self.changing_lines()
        lines = tuple(_changed(line) if at in changing else line for at, line in enumerate(self.lines))
        return replace(self, lines=lines, moved=tuple(map(_changed, self.moved)))

    def with_values_moved(self) -> "OwnPrompt":
        lines, moved = list(self.lines), []
        for at in self.changing_lines():
            if len(lines[at]) <= LONGEST_LINE:
                moved.append(lines[at])
                lines[at] = ""
            while found := next(_values_in(lines[at]), None):
                moved.append(found[1][0])
                lines[at] = lines[at].replace(found[1][0], "_")
        return replace(self, lines=tuple(lines), moved=tuple(moved))


def _values_in(line: str) -> Iterator[tuple[str, re.Match[str]]]:
    for kind, pattern in _VALUES.items():
        if found := next((each for each in pattern.finditer(line) if re.search(r"\d", each[0])), None):
            yield kind, found


def _changed(line: str) -> str:
    for _, found in list(_values_in(line)):
        value = re.sub(r"\d(?=\D*$)", lambda digit: str(int(digit[0]) % 9 + 1), found[0])
        line = line[: found.start()] + value + line[found.end() :]
    return line


def most_tokens(size: int, model: ModelInfo) -> int:
    """Return the tokens that so many bytes of a user's text may take. The built-in model knows few words."""
    return 512 + (size if model.builtin else size * 2 // 5)


def _example() -> OwnPrompt:
    lines = ["You help with code.", "Today is 2026-10-06."]
    for heading in ("Style", "Tools", "Safety", "Project"):
        lines += ["", f"# {heading}", filler(200, random.Random(heading))]
    return OwnPrompt(tuple(lines))


def read_prompt(file: str | Path | None) -> OwnPrompt:
    """Read a system prompt from a text file, or from a JSON request with its tools. With no file, give an example."""
    if file is None:
        return _example()
    path = paths.resolve(file)
    if not path.is_file():
        raise LabError("There is no file with the prompt at that path. Give a text file, or a request as JSON.")
    if path.stat().st_size > MOST_BYTES:
        raise LabError(f"The prompt's file is over the limit of {MOST_BYTES // 10**6} MB. Give one prompt alone.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text or text.startswith(("{\\rtf", "%PDF")):
        raise LabError("The prompt's file is binary, or not plain UTF-8 text. Save it as plain text in UTF-8.")
    if not text.strip():
        raise LabError("The prompt's file is empty.")
    if path.suffix.lower() in (".json", ".jsonl") or re.match(r'\s*\{\s*"', text):
        return _from_request(text)
    return OwnPrompt(tuple(text.rstrip().split("\n")))


class _Recorded(msgspec.Struct):
    request: Body | None = None


def _from_request(text: str) -> OwnPrompt:
    try:
        body = decode(text.encode(), _Recorded).request or decode(text.encode(), Body)
        body.prompt = body.prompt or QUESTION  # so that a system prompt with no message is read too
        prompt = PromptReader().read(body)
    except ValueError:
        raise LabError(
            "The prompt's file begins as JSON, but is not one whole request. Give one, or plain text."
        ) from None
    assert prompt is not None
    parts = prompt.system or prompt.history[:1]
    system = "\n".join(part.text for part in parts)
    if system.strip() in ("", QUESTION) and not prompt.tools:
        raise LabError("The request in the prompt's file has no system prompt, message or tool.")
    tools = tuple({"type": "function", "function": msgspec.json.decode(tool.text)} for tool in prompt.tools)
    return OwnPrompt(tuple((system.rstrip() or QUESTION).split("\n")), tools)
