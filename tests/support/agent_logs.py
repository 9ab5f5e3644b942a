"""Logs as each agent writes them, with `text` in every field of free text. The layouts follow real logs."""

import json
from datetime import UTC, datetime

# Seconds since the start, prompt tokens, cached tokens, and what happened just before.
STORY = [
    (0, 10_000, 0, ""),
    (10, 11_000, 10_000, ""),
    (20, 0, 0, "aborted"),
    (900, 12_000, 0, "idle"),
    (910, 5_000, 1_000, "compaction"),
    (920, 6_000, 0, "model change"),
    (930, 7_000, 6_000, ""),
]


def stamp(seconds):
    return (
        datetime.fromtimestamp(1_790_000_000 + seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    )


def with_models(story, model):
    for number, (seconds, prompt, cached, event) in enumerate(story):
        model += "-2" * (event == "model change")
        yield number, stamp(seconds), prompt, cached, event, model


def claude_code(story=STORY, name="s", text="x", model="claude-opus-4-5", **more):
    common = {"isSidechain": False, "cwd": text, "sessionId": name, "gitBranch": text, **more}
    parent = None
    for number, time, prompt, cached, event, used in with_models(story, model):
        usage = {"input_tokens": min(3, prompt), "cache_read_input_tokens": cached, "output_tokens": 9}
        usage["cache_creation_input_tokens"] = prompt - cached - usage["input_tokens"]
        reply = {
            "id": f"{name}-{number}",
            "role": "assistant",
            "model": used if prompt else "<synthetic>",
            "usage": usage,
        }
        lines = [{"type": "system", "subtype": "compact_boundary", "content": text}] * (event == "compaction")
        lines.append({"type": "user", "message": {"role": "user", "content": text}, "toolUseResult": {"stdout": text}})
        lines += [
            {"type": "assistant", "message": reply | {"content": [{"type": kind, kind: text}]}}
            for kind in ("thinking", "text")
        ]
        for place, line in enumerate(lines):
            own = f"{name}-{number}-{place}"
            yield {"parentUuid": parent, **common, **line, "uuid": own, "timestamp": time}
            parent = own


def codex(story=STORY, name="s", text="x", model="gpt-5.4", old=False):
    yield {"timestamp": stamp(0), "type": "session_meta", "payload": {"id": name, "cwd": text}}
    total = 0
    for number, time, prompt, cached, event, used in with_models(story, model):
        usage, total = {"input_tokens": prompt, "cached_input_tokens": cached}, total + prompt
        count = {
            "type": "token_count",
            "info": {"total_token_usage": {"total_tokens": total}, "last_token_usage": usage},
        }
        lines = [("compacted", {"message": text})] * (event == "compaction")
        lines += [("turn_context", {"model": used, "cwd": text}), ("event_msg", {"type": "token_count", "info": None})]
        lines += [("token_usage_record", {"response_id": f"{name}-{number}", "usage": usage})] * (not old)
        lines += [("event_msg", count), ("response_item", {"type": "message", "content": text}), ("event_msg", count)]
        yield from ({"timestamp": time, "type": kind, "payload": payload} for kind, payload in lines)


def pi(story=STORY, name="s", text="x", model="claude-opus-4-5"):
    yield {"type": "session", "id": name, "timestamp": stamp(0), "cwd": text, "thinkingLevel": text}
    for _, time, prompt, cached, event, used in with_models(story, model):
        if event == "compaction":
            yield {"type": "compaction", "timestamp": time, "summary": text}
        usage = {"input": prompt - cached, "cacheRead": cached, "cacheWrite": 0}
        reply = {"role": "assistant", "content": [{"text": text}], "provider": text, "model": used, "usage": usage}
        yield {"type": "message", "timestamp": time, "message": reply}


def qwen_code(story=STORY, name="s", text="x", model="qwen3-coder"):
    for number, time, prompt, cached, event, used in with_models(story, model):
        common = {"sessionId": name, "timestamp": time, "cwd": text}
        if event == "compaction":
            yield common | {"type": "system", "subtype": "chat_compression", "systemPayload": {"summary": text}}
        yield common | {"type": "user", "message": {"role": "user", "parts": [{"text": text}]}}
        usage = {"promptTokenCount": prompt, "cachedContentTokenCount": cached}
        yield common | {"uuid": f"{name}-{number}", "type": "assistant", "model": used, "usageMetadata": usage}


# Each agent's writer, and its usual folder.
AGENTS = {
    "Claude Code": (claude_code, ".claude/projects"),
    "Codex": (codex, ".codex/sessions"),
    "Pi": (pi, ".pi/agent/sessions"),
    "omp": (lambda **more: pi([(1 + seconds, *rest) for seconds, *rest in STORY], **more), ".omp/agent/sessions"),
    "Qwen Code": (qwen_code, ".qwen/projects"),
}


def write(file, lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
    return file
