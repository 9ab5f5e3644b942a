"""Where a request first differs from the one that it continues, and why. Rules go by the shape of the change."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from labutils.traffic.audit.history_causes import (
    has_slid,
    history_cause,
    is_compacted,
    is_reordered_json,
    stripped_cause,
)
from labutils.traffic.audit.prompt_patterns import continuation_of, extends, shared_length
from labutils.traffic.record.request_formats import Part, Prompt

EXCERPT = 60  # characters on each side of the difference
CONTEXT = 300  # characters on each side of a change that are searched with it
LONGEST_SEARCHED = 200_000

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
DATE = re.compile(
    rf"(?<![\d.])(?:\d{{4}}[-/.年]\d\d?[-/.月]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d)(?!\d)"
    rf"|\b(?:{_MONTH} (?:{_DAY},? )?\d{{4}}|{_MONTH} {_DAY}|{_DAY}[ -](?:of )?{_MONTH},?(?:[ -]\d{{4}})?)\b"
    r"|\b(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?\b",
    re.IGNORECASE,
)
# In other languages, whose words we do not know: "Freitag, der 20. November 2026", or the weekday of 2026年11月20日.
_FOREIGN_DATE = re.compile(
    r"\b(?:[^\W\d]{2,13}[,.]? (?:\w{2,3} )?)?\d\d?(?:\.|er)? (?:de )?[^\W\d]{3,12}\.? (?:de )?20[23]\d\b"
    r"|(?:星期|周|週)[一二三四五六日天]|[月火水木金土日]曜日?|\W[月火水木金土日](?=[)\uff09])"
    r"|\d{4}년 ?\d\d?월 ?\d\d?일|\w요일"
)
_TIME_OR_ID = re.compile(
    r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?|(?<![\w-])[\w-]{0,40}[\da-f]{8}[\w-]*", re.IGNORECASE
)
_NUMBERED = re.compile(
    r"(?<![\w-])(?=[\w-]*\d)[\w-]+(?:[.,](?:\d\w*|[\da-f]+\b))*|(?<=id[:=] )\w+|(?<=id=)\w+", re.IGNORECASE
)
_LABEL = re.compile(
    r"(\b|_)(id|time|turn|step|count|counter|request|session|seq|nonce|tokens)\W{1,4}\S{0,60}\d", re.IGNORECASE
)
_MODE = re.compile(
    r"\b(plan|planning|build|act|ask|code|architect|debug|edit|read-only)[ _-]mode\b"
    r"|\bmode\b[^.\n]{0,20}(:|changed|switched|active)|<(current_)?mode>",
    re.IGNORECASE,
)
# A line that heads an embedded file or a list, as against a sentence that mentions one.
_MARKS = r"[^\w\n]{0,12}"
_HEADINGS = re.compile(
    r"^(?P<instructions_file>.{0,200}((?-i:[A-Z]{4})(?<!SKILL|EADME)(?<!PLAN|TODO)(\.local)?\.md|\.\w{1,12}rules|instructions\.md)"
    r"([\"'`*\])>: -]{0,12}| \(.{0,120}\):?| instructions for .*)"
    rf"|{_MARKS}(project|custom|user|repository)[ _-](instructions|rules|context){_MARKS})$"
    rf"|^(?P<skill_list>{_MARKS}(available[ _-])?skills\b.{{0,60}}|.{{0,120}}\bskills\b.{{0,80}}:{_MARKS})$"
    rf"|^(?P<tool_list>{_MARKS}(available[ _-])?(tools|mcp[ _-]servers){_MARKS})$",
    re.IGNORECASE | re.MULTILINE,
)
_TAG = re.compile(r"^[ \t]*<(/?)([\w-]+)[^<>\n]*>[ \t]*$", re.MULTILINE)


@dataclass
class Change:
    cause: str
    where: str
    before: str
    after: str
    detail: str | None = None  # for advice: which option, or what the template did


def excerpts(old: str, new: str) -> tuple[str, str]:
    """Return the text around the first difference, from each side."""
    at = shared_length(old, new)
    start, end = max(0, at - EXCERPT // 2), at + EXCERPT

    def excerpt(text: str) -> str:
        opening = "…" if start > 0 else ""
        ending = "…" if len(text) > end else ""
        return opening + text[start:end] + ending

    return excerpt(old), excerpt(new)


def first_difference(old: Prompt, new: Prompt) -> tuple[str, str, str] | None:
    """Return its place, and the text around it from each side. Return None if the new prompt only appends."""
    for setting in ("model", "effort"):
        if getattr(old, setting) != getattr(new, setting):
            return setting, *excerpts(getattr(old, setting), getattr(new, setting))
    if old.system == new.system and old.tools == new.tools and extends(old.history, new.history):
        return None
    was, now = old.parts, new.parts
    at = shared_length(was, now)
    if at == len(was):
        return None
    if at == len(now):
        return old.where(at), *excerpts(was[at].printed, "")
    before, after = was[at].printed, now[at].printed
    if before == after:
        before, after = (f"{part.role} {part.name}" for part in (was[at], now[at]))
    return old.where(at) if was[at].role == "definition" else new.where(at), *excerpts(before, after)


def change_between(old: Prompt, new: Prompt, after_summary: bool = False) -> Change | None:
    found = first_difference(old, new)
    if found is None:
        return None
    is_billing = bool(old.system and new.system) and new.system[0].kind == "billing" and old.system[0] != new.system[0]
    if is_billing and found[0] == "system":
        return Change("volatile_value", *found, "billing")
    return Change(_cause_of_break(old, new, after_summary), *found)


def _cause_of_break(old: Prompt, new: Prompt, after_summary: bool) -> str:
    """Return the cause. Where several things changed, it is the one that brought the others about."""
    if old.model != new.model:
        return "model"
    if old.effort != new.effort:
        return "effort"
    at = shared_length(old.history, new.history)
    history_changed = not extends(old.history, new.history)
    same_head = old.system == new.system and old.tools == new.tools
    was, now = old.history[at:], new.history[at:]
    stripped = stripped_cause(was, now) if history_changed else None
    if history_changed and not stripped and is_compacted(old.history, new.history, at, after_summary):
        return "sliding_window" if not after_summary and has_slid(old.history, new.history, at) else "compaction"
    if same_head:
        return stripped or history_cause(was, now, old.history[at - 1] if at else None) or _edit_cause(was[0], now[0])
    if _only_key_order(old.system + old.tools, new.system + new.tools):
        return "key_order"

    other_tools = [tool.name for tool in old.tools] != [tool.name for tool in new.tools]
    if old.system != new.system:
        found = _text_cause(_joined(old.system), _joined(new.system))
    else:
        described = (_joined(prompt.tools).replace("\\n", "\n") for prompt in (old, new))
        found = None if other_tools else _text_cause(*described)
    if found in ("date", "skill_list") or (found == "volatile_value" and not other_tools):
        return found
    notes = ([part for part in prompt.history[at:] if part.role in ("user", "system")] for prompt in (old, new))
    spoken = [_joined([*prompt.system, *said]) for prompt, said in zip((old, new), notes, strict=True)]
    if any(_MODE.search(line) for lines in _changed_lines(*spoken) for line in lines):
        return "mode_switch"
    if found == "instructions_file":
        return found
    return "tool_list" if found or old.tools != new.tools else "system_prompt_edit"


def _only_key_order(old: Sequence[Part], new: Sequence[Part]) -> bool:
    pairs = zip(old, new, strict=False)
    return len(old) == len(new) and all(was is now or is_reordered_json(was.text, now.text) for was, now in pairs)


def _edit_cause(was: Part, now: Part) -> str:
    """Return the cause of an edit within one message. If it is the whole prompt, its growth is no part of the edit."""
    grown_at = continuation_of(was.text, now.text)
    found = _text_cause(was.text, now.text[:grown_at])
    if grown_at and grown_at < len(was.text) - EXCERPT and not found:
        return "sliding_window"
    return found or ("system_prompt_edit" if was.role == "system" else "history_edit")


def _joined(parts: Iterable[Part]) -> str:
    return "\n".join(part.printed for part in parts)


def _changed_lines(old: str, new: str) -> tuple[list[str], list[str]]:
    was, now = old.split("\n"), new.split("\n")
    common = set(was) & set(now)
    return [line for line in was if line not in common], [line for line in now if line not in common]


def _near_the_change(old: str, new: str) -> tuple[str, str]:
    """Return both texts without the long stretches that they share at either end, such as in minified JSON."""
    start = shared_length(old, new)
    end = max(0, shared_length(old[start:][::-1], new[start:][::-1]) - CONTEXT)
    start = max(0, start - CONTEXT)
    return old[start : len(old) - end], new[start : len(new) - end]


def _differ_only_in(old: str, new: str, *patterns: re.Pattern[str]) -> bool:
    if not old or max(len(old), len(new)) > LONGEST_SEARCHED:
        return False
    for pattern in patterns:
        old, new = pattern.sub("0", old), pattern.sub("0", new)
    return old == new


def value_cause(old: str, new: str) -> str | None:
    """Return `date` or `volatile_value` if two texts differ in nothing else."""
    old, new = _near_the_change(old, new)
    if _differ_only_in(old, new, DATE) or _differ_only_in(old, new, _FOREIGN_DATE, DATE):
        return "date"
    return "volatile_value" if _differ_only_in(old, new, DATE, _TIME_OR_ID, _NUMBERED) else None


def _text_cause(old: str, new: str) -> str | None:
    removed, added = _near_the_change(*("\n".join(lines) for lines in _changed_lines(old, new)))
    value = value_cause(removed, added)
    if value == "date" or (value and (_differ_only_in(removed, added, DATE, _TIME_OR_ID) or _LABEL.search(added))):
        return value
    changed = f"{removed}\n{added}"
    if heading := _HEADINGS.search(changed):
        return heading.lastgroup
    if section := _open_section(old[: old.rfind("\n", 0, shared_length(old, new)) + 1]):
        return section
    if value:
        return value
    if re.search(r"<skill\b|SKILL\.md|skill://", changed):
        return "skill_list"
    return "tool_list" if re.search(r"(?<![a-z])mcp(?![a-z])", changed, re.IGNORECASE) else None


def _open_section(text: str) -> str | None:
    """Return the embedded file or list that is still open at the end of `text`."""
    headings = list(_HEADINGS.finditer(text))
    if not headings:
        return None
    kind, since = str(headings[-1].lastgroup), text[headings[-1].end() :]
    tags = _TAG.findall(since)
    opened = {name for closes, name in tags if not closes}
    if any(closes and name not in opened for closes, name in tags):
        return None
    if kind == "instructions_file":
        heading_is_a_tag = headings[-1][0].lstrip().startswith("<")
        another_section_began = opened and not heading_is_a_tag and "INSTRUCTIONS" not in opened
        return None if another_section_began else kind
    # A list ends at the next heading or paragraph.
    ended = re.search(r"^#|^[ \t]*[-*] .*\n\n+[^-*\s]", since, re.MULTILINE) or any(
        kind[:4] not in name for name in opened
    )
    return None if ended else kind
