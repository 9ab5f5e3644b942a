"""Where a request first differs from the one that it continues, and why. Rules go by the shape of the change."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from labutils.traffic.audit.prompt_patterns import extends, is_summary, shared_length
from labutils.traffic.record.request_formats import Part, Prompt

FIXES = {
    "tool_list": "Connect MCP servers before the conversation starts. Keep tools, and the keys in them, in one order.",
    "effort": "Pick one reasoning effort for the whole conversation.",
    "model": "Stay with one model, or switch early. Each model has its own cache.",
    "date": "Leave the date out, or append a note when it changes.",
    "volatile_value": "Move times, ids and counters into the newest message, and leave them unchanged there.",
    "skill_list": "Add skills before the conversation starts, or announce them in an appended note.",
    "instructions_file": "Edit the instructions file between conversations, or append the change as a note.",
    "mode_switch": "Keep the system prompt and tools the same in every mode, and append a note about the mode.",
    "reminder_removed": "Leave a reminder in the history once it has been sent.",
    "tool_result_rewritten": "Leave old tool results alone until compaction. In omp: compaction.supersedeReads false.",
    "compaction": "Compact late and seldom, keep little, and let the summary request reuse the conversation's prefix.",
    "template": "The requests only append; the chat template rewrites. Send late notes as the user, or change model.",
    "system_prompt_edit": "Write the system prompt once, and append any change as a note.",
    "history_edit": "Only append to the history.",
}
EXCERPT = 60  # characters on each side of the difference

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DATE = re.compile(
    rf"(?<![\d.])(?:\d{{4}}[-/.年]\d\d?[-/.月]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d)(?!\d)"
    rf"|\b(?:{_MONTH} (?:{_DAY},? )?\d{{4}}|{_MONTH} {_DAY}|{_DAY}[ -](?:of )?{_MONTH},?(?:[ -]\d{{4}})?)\b"
    r"|\b(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?\b",
    re.IGNORECASE,
)
_TIME_OR_ID = re.compile(r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?|[\w-]{0,40}[\da-f]{8,}[\w-]*", re.IGNORECASE)
_NUMBERED = re.compile(r"(?<![\w-])(?=[\w-]*\d)[\w-]+(?:[.,]\d+)*|(?<=id[:=] )\w+|(?<=id=)\w+", re.IGNORECASE)
_LABEL = re.compile(
    r"(\b|_)(id|time|turn|step|count|counter|request|session|seq|nonce|tokens)\W{1,4}\S*\d", re.IGNORECASE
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
_REMINDER = re.compile(r"\s*(<[\w-]+ |<?[\w-]+>|\[[^\]\n]+\])|.{0,200}\b(remind|mode\b)", re.IGNORECASE | re.DOTALL)
_STUB = re.compile(r"\[[^\]]{0,80}(prun|truncat|omit|clear|supersed|remov|elid|outdated)", re.IGNORECASE)


@dataclass
class Difference:
    kept_bytes: int  # of the old prompt, in the assumed layout
    where: str = ""  # empty where the new prompt only appends
    before: str = ""
    after: str = ""


def excerpts(old: str, new: str) -> tuple[str, str]:
    """Return the text around the first difference, from each side."""
    at = shared_length(old, new)
    start, end = max(0, at - EXCERPT // 2), at + EXCERPT

    def excerpt(text: str) -> str:
        opening = "…" if start > 0 else ""
        ending = "…" if len(text) > end else ""
        return opening + text[start:end] + ending

    return excerpt(old), excerpt(new)


def difference(old: Prompt, new: Prompt) -> Difference:
    for setting in ("model", "effort"):
        if getattr(old, setting) != getattr(new, setting):
            return Difference(0, setting, *excerpts(getattr(old, setting), getattr(new, setting)))
    was, now = old.parts, new.parts
    if extends(was, now):
        return Difference(old.size)
    at = shared_length(was, now)
    kept = sum(part.size for part in was[:at])
    if at == len(now):
        return Difference(kept, old.where(at), *excerpts(was[at].printed, ""))
    before, after = was[at].printed, now[at].printed
    if was[at].role == now[at].role:
        kept += len(before[: shared_length(before, after)].encode())
    if before == after:
        before, after = (f"{part.role} {part.name}" for part in (was[at], now[at]))
    where = old.where(at) if was[at].role == "definition" else new.where(at)
    return Difference(kept, where, *excerpts(before, after))


def cause_of_break(old: Prompt, new: Prompt, after_summary: bool) -> str:
    """Return the cause. Where several things changed, it is the one that brought the others about."""
    if old.model != new.model:
        return "model"
    if old.effort != new.effort:
        return "effort"
    at = shared_length(old.history, new.history)
    history_changed = not extends(old.history, new.history)
    if history_changed and _compacted(old.history, new.history, at, after_summary):
        return "compaction"
    if old.system == new.system and old.tools == new.tools:
        return _history_cause(old.history[at:], new.history[at:], old.history[at - 1] if at else None)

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


def _joined(parts: Iterable[Part]) -> str:
    return "\n".join(part.printed for part in parts)


def _changed_lines(old: str, new: str) -> tuple[list[str], list[str]]:
    was, now = old.split("\n"), new.split("\n")
    common = set(was) & set(now)
    return [line for line in was if line not in common], [line for line in now if line not in common]


def _text_cause(old: str, new: str) -> str | None:
    removed, added = ("\n".join(lines) for lines in _changed_lines(old, new))

    def differs_only_in(*patterns: re.Pattern[str]) -> bool:
        was, now = removed, added
        for pattern in patterns:
            was, now = pattern.sub("0", was), pattern.sub("0", now)
        return bool(removed) and was == now

    if differs_only_in(_DATE):
        return "date"
    if differs_only_in(_DATE, _TIME_OR_ID) or (_LABEL.search(added) and differs_only_in(_DATE, _TIME_OR_ID, _NUMBERED)):
        return "volatile_value"
    changed = f"{removed}\n{added}"
    if heading := _HEADINGS.search(changed):
        return heading.lastgroup
    if section := _open_section(old[: old.rfind("\n", 0, shared_length(old, new)) + 1]):
        return section
    if differs_only_in(_DATE, _TIME_OR_ID, _NUMBERED):
        return "volatile_value"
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


def _compacted(old: Sequence[Part], new: Sequence[Part], at: int, after_summary: bool) -> bool:
    """Return whether replies have gone from the history, either for a summary or from its front."""
    were, are = (sum(part.role == "assistant" for part in history) for history in (old, new))
    if are < were and (after_summary or (at == 0 and are < were / 2)):
        return True  # whatever differs first, which may be a mere timestamp
    kept = set(new)
    resumes = next((old.index(part, at + 1) for part in new[at : at + 3] if part in old[at + 1 :]), len(old))
    inserted = [part for part in new[at : at + 3] if part not in old]
    replies = [part for part in old[at:resumes] if part.role == "assistant"]
    if len(replies) <= sum(part.role == "assistant" for part in inserted) and len(new) > len(old):
        return False  # edited in place
    if any(part not in kept for part in replies) and any(map(is_summary, inserted)):
        return True
    slid = resumes < len(old) and old[resumes] in new[at:resumes]
    return bool(replies) and at <= 3 and (slid or (at == 0 and len(new) <= len(old) and old[-1] not in kept))


def _history_cause(old: Sequence[Part], new: Sequence[Part], previous: Part | None) -> str:
    """Return the cause of a change in the history. `old` and `new` begin at the first message that differs."""
    if not new or old[0].role == "assistant":
        return "history_edit"
    was, now = old[0], new[0]
    if was.role != "tool" and (now.role != was.role or now in old[1:2]):
        beside_another = (previous and previous.role != "assistant") or now.role == "user" or was.role == "system"
        return (
            "reminder_removed"
            if now not in old[2:] and (beside_another or _REMINDER.match(was.text))
            else "history_edit"
        )
    if (was.role, was.name) != (now.role, now.name):
        return "history_edit"
    start = shared_length(was.text, now.text)
    end = shared_length(was.text[start:][::-1], now.text[start:][::-1])
    removed = was.text.replace(now.text, "", 1) if now.text in was.text else was.text[start : len(was.text) - end]
    if now.text and (now.text in was.text or start + end == len(now.text)):
        moved = len(removed.strip()) > 20 and any(
            removed.strip() in part.text for part in new[1:] if part.role == was.role
        )
        if "reminder" in removed.lower() or (was.role != "tool" and (moved or _REMINDER.match(removed))):
            return "reminder_removed"
    if was.role == "tool" or (_STUB.search(now.text) and len(now.text) < len(was.text)):
        return "tool_result_rewritten"
    return _text_cause(was.text, now.text) or ("system_prompt_edit" if was.role == "system" else "history_edit")
