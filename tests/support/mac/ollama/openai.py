"""Translates between /v1/chat/completions and Ollama's own chat."""

import json
from datetime import datetime


def native_request(body):
    """/v1 has no place for num_ctx, keep_alive or truncate, so any that were sent are lost."""
    effort = body.get("reasoning_effort")
    return {
        "model": body["model"],
        "messages": [_native_message(message) for message in body["messages"]],
        "tools": body.get("tools"),
        "think": False if effort == "none" else effort,
        "stream": bool(body.get("stream")),
        "options": {"num_predict": body.get("max_tokens")},
        "_debug_render_only": body.get("_debug_render_only"),
    }


def _native_message(message):
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n\n".join(part.get("text", "") for part in content)
    functions = [call["function"] for call in message.get("tool_calls") or []]
    return {
        "role": message["role"],
        "content": content,
        "thinking": message.get("reasoning"),
        "tool_calls": [{"function": one | {"arguments": json.loads(one["arguments"])}} for one in functions],
    }


def _envelope(record, kind, **fields):
    created = int(datetime.fromisoformat(record["created_at"]).timestamp())
    return {"id": "chatcmpl-1", "object": kind, "created": created, "model": record["model"], **fields}


def _choices(record, key):
    said = {"reasoning" if name == "thinking" else name: text for name, text in record["message"].items()}
    return [{"index": 0, key: said, "finish_reason": record.get("done_reason")}]


def _usage(record):
    prompt, output = record.get("prompt_eval_count", 0), record.get("eval_count", 0)
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    if "prompt_eval_cached_count" in record:
        usage["prompt_tokens_details"] = {"cached_tokens": record["prompt_eval_cached_count"]}
    return usage


def completion(record):
    reply = _envelope(record, "chat.completion", choices=_choices(record, "message"), usage=_usage(record))
    if "_debug_info" in record:
        reply["_debug_info"] = record["_debug_info"]
    return reply


def events(record, include_usage):
    """Return the server-sent events that stand for one line of Ollama's own stream."""
    texts = [json.dumps(_envelope(record, "chat.completion.chunk", choices=_choices(record, "delta")))]
    if record["done"]:
        if include_usage:
            texts.append(json.dumps(_envelope(record, "chat.completion.chunk", choices=[], usage=_usage(record))))
        texts.append("[DONE]")
    return "".join(f"data: {text}\n\n" for text in texts)


def error(status, message):
    kind = {400: "invalid_request_error", 404: "not_found_error"}.get(status, "api_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}
