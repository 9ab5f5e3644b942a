"""Why the history of a conversation changed. Rules go by the shape of the change."""

import re
from collections.abc import Iterable, Sequence

import msgspec

from labutils.traffic.audit.prompt_patterns import is_summary, shared_length
from labutils.traffic.record.request_formats import Part

_REMINDER = re.compile(r"\s*(<[\w-]+ |<?[\w-]+>|\[[^\]\n]+\])|.{0,200}\b(remind|mode\b)", re.IGNORECASE | re.DOTALL)
_PICTURE = re.compile(r"\[(input_)?(image|image_url|file|document) [\da-f]{8}\]")
_INLINE_THINKING = re.compile(r"<(think|thinking)>.*?</\1>", re.DOTALL)
_RULES = re.compile(r"remind|\brules\b|\bmode\b|\btodo", re.IGNORECASE)
DOCUMENT_CHARACTERS = 1_000  # moving text that is shorter than this is taken for a reminder
_STUB = re.compile(r"\[[^\]]{0,80}(prun|truncat|omit|clear|supersed|remov|elid|outdated)", re.IGNORECASE)


def is_compacted(old: Sequence[Part], new: Sequence[Part], at: int, after_summary: bool) -> bool:
    """Return whether replies have gone from the history, either for a summary or from its front."""
    were, are = (sum(part.role == "assistant" for part in history) for history in (old, new))
    if (after_summary and are < max(1, were)) or (at == 0 and are < were / 2):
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


def has_slid(old: Sequence[Part], new: Sequence[Part], at: int) -> bool:
    """Return whether a compacted history only lost its oldest few messages, and stayed about as long."""
    known = set(old)
    goes_on = any(part in known for part in new[at : at + 3])
    has_summary = any(is_summary(part) for part in new[at : at + 2] if part not in known and part.role == "user")
    return goes_on and not has_summary and len(new) >= 0.7 * len(old)


def picture_count(parts: Iterable[Part]) -> int:
    return sum(len(_PICTURE.findall(part.text)) for part in parts)


def is_reordered_json(old: str, new: str) -> bool:
    """Return whether two texts are the same JSON, but for the order of keys and the spaces between them."""
    try:
        return old != new and old[:1] in "{[" and msgspec.json.decode(old) == msgspec.json.decode(new)
    except (ValueError, RecursionError):
        return False


def stripped_cause(old: Sequence[Part], new: Sequence[Part]) -> str | None:
    """Return what a message lost, if it is otherwise the same. `old` and `new` begin at the first that differs."""
    if not new:
        return None
    was, now = old[0], new[0]
    stood_alone = not (was.text or was.calls)  # as in the Responses API
    if was.thinking and (now is was.bare or (stood_alone and not now.thinking and now in old[1:3])):
        return "thinking_removed"
    if was.role == now.role == "assistant":
        if was.text != now.text and _INLINE_THINKING.sub("", was.text).strip() == now.text.strip():
            return "thinking_removed"
        if (was.text, was.thinking, len(was.calls)) == (now.text, now.thinking, len(now.calls)) and all(
            one == other or (one[:2] == other[:2] and is_reordered_json(one.arguments, other.arguments))
            for one, other in zip(was.calls, now.calls, strict=True)
        ):
            return "key_order"
    if was.role == now.role and is_reordered_json(was.text, now.text):
        return "key_order"
    pictures = [found[0] for found in _PICTURE.finditer(was.text)]
    is_in_place = now.role == was.role or now in old[1:2]
    if is_in_place and now not in old[2:] and any(picture not in now.text for picture in pictures):
        return "picture_removed"
    return None


def history_cause(old: Sequence[Part], new: Sequence[Part], previous: Part | None) -> str | None:
    """Return the cause of a change in the history, or None if it is an edit within one message's text.

    `old` and `new` begin at the first message that differs, and `previous` is the one before that.
    """
    if not new or old[0].role == "assistant":
        return "history_edit"
    was, now = old[0], new[0]
    if previous is None and now.role == "assistant" and now in old[1:2]:
        return "sliding_window"  # it has lost only the first question so far
    if was.role != "tool" and was in new[1:] and _is_document(was.text) and now in old[1:3]:
        return "moved_text"
    if was.role != "tool" and (now.role != was.role or now in old[1:2]):
        if _is_document(was.text) and _comes_again(was.text, new[1:]):
            return "moved_text"
        beside_another = (previous and previous.role != "assistant") or now.role == "user" or was.role == "system"
        is_reminder = now not in old[2:] and (beside_another or _REMINDER.match(was.text))
        return "reminder_removed" if is_reminder else "history_edit"
    if (was.role, was.name) != (now.role, now.name):
        return "history_edit"
    start = shared_length(was.text, now.text)
    end = shared_length(was.text[start:][::-1], now.text[start:][::-1])
    removed = was.text.replace(now.text, "", 1) if now.text in was.text else was.text[start : len(was.text) - end]
    if now.text and (now.text in was.text or start + end == len(now.text)):
        later = [part for part in new[1:] if part.role == was.role]
        if was.role != "tool" and _is_document(removed) and _comes_again(removed, later):
            return "moved_text"
        moved = len(removed.strip()) > 20 and any(removed.strip() in part.text for part in later)
        if "reminder" in removed.lower() or (was.role != "tool" and (moved or _REMINDER.match(removed))):
            return "reminder_removed"
    if was.role == "tool" or (_STUB.search(now.text) and len(now.text) < len(was.text)):
        return "tool_result_rewritten"
    return None


def _is_document(text: str) -> bool:
    return len(text) >= DOCUMENT_CHARACTERS and not _RULES.search(text, 0, 200)


def _comes_again(text: str, later: Sequence[Part]) -> bool:
    """Return whether a later message holds the text, or another under the same opening words."""
    opening, middle = text.strip()[:20], text[len(text) // 2 :][:100]
    return any(opening in part.text or middle in part.text for part in later if len(part.text) >= DOCUMENT_CHARACTERS)
