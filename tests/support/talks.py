"""A made-up agent's requests, and the same requests in each API's spelling."""

import copy
import json
import random

from labutils.common.filler_words import WORDS

ARGUMENTS = '{"path":"a","limit":9}'


def text(words, seed):
    return " ".join(random.Random(str(seed)).choices(WORDS, k=words))


def tool(name, description=None):
    schema = {"type": "object", "properties": {"path": {"type": "string"}, "limit": {"type": "integer"}}}
    function = {"name": name, "description": description or text(20, name), "parameters": schema}
    return {"type": "function", "function": function}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


SYSTEM = f"""You are Quill, an agent for code. Follow any AGENTS.md file that you come across.
{text(120, "rules")}

# Skills
- lint: checks style
- ship: makes a release

# Style
Be brief.

<environment>
Current date: Tuesday, 6 October 2026
Clock: 09:15:02
Run id: 7f3a9c2e-1111-4222-8333-9d4e5f6a7b8c
Turns used: 4
</environment>

Contents of /work/CLAUDE.md (project instructions):
# Rules
Indent with 2 spaces.

Request id: q7k
"""


TITLE = {"model": "m", "messages": [user("Give this chat a title.")]}


def conversation(turns, seed=0, system=SYSTEM, words=60):
    """Two requests a turn: the user's message, then a tool's result."""
    messages = [{"role": "system", "content": system}]
    for turn in range(turns):
        call = {"id": f"c{seed}-{turn}", "type": "function", "function": {"name": "read", "arguments": ARGUMENTS}}
        answer = [assistant(text(9, (seed, turn, "a")))] if turn > 0 else []
        steps = [
            [*answer, user(text(12, (seed, turn)))],
            [
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call["id"], "content": text(words, (seed, turn, "t"))},
            ],
        ]
        for step in steps:
            messages = messages + step
            tools = [tool(name) for name in ("edit", "read", "shell")]
            yield {"model": "m", "messages": messages, "tools": tools, "reasoning_effort": "high"}


def _text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def as_anthropic(request):
    system, messages = [], []
    for message in request["messages"]:
        parts = [{"type": "text", "text": said}] if (said := _text_of(message)) else []
        if message["role"] == "system" and not messages:
            system += parts
            continue
        if thinking := message.get("reasoning_content"):
            parts.insert(0, {"type": "thinking", "thinking": thinking, "signature": "x"})
        for call in message.get("tool_calls", []):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            parts.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        if message["role"] == "tool":
            parts = [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": parts}]
            if messages[-1]["role"] == "user":
                messages[-1]["content"] += parts
                continue
        messages.append({"role": "assistant" if message["role"] == "assistant" else "user", "content": parts})
    messages[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}
    functions = [tool["function"] for tool in request.get("tools", [])]
    tools = [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions]
    body = {"system": system, "messages": messages, "tools": tools}
    body |= {"tool_choice": {"type": request.get("tool_choice", "auto")}}
    return "/v1/messages", body | {
        "model": request["model"],
        "output_config": {"effort": request.get("reasoning_effort")},
    }


def as_responses(request):
    items = []
    for message in request["messages"]:
        said = _text_of(message)
        if thinking := message.get("reasoning_content"):
            items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": thinking}]})
        if message["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": said})
        elif said:
            role = message["role"].replace("system", "developer")
            items.append({"type": "message", "role": role, "content": [{"type": "input_text", "text": said}]})
        items += [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in message.get("tool_calls", [])]
    tools = [{"type": "function", **tool["function"]} for tool in request.get("tools", [])]
    body = {"model": request["model"], "input": items, "tools": tools, "tool_choice": request.get("tool_choice")}
    return "/v1/responses", body | {"reasoning": {"effort": request.get("reasoning_effort")}}


def as_ollama(request):
    body = copy.deepcopy(request)
    for message in body["messages"]:
        message.update(content=_text_of(message), thinking=message.pop("reasoning_content", ""))
        message.pop("tool_call_id", None)
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return "/api/chat", body | {"think": body.pop("reasoning_effort", None)}


APIS = {
    "chat": lambda request: ("/v1/chat/completions", request),
    "anthropic": as_anthropic,
    "responses": as_responses,
    "ollama": as_ollama,
}


def write(file, requests, api="chat", **more):
    with file.open("w") as lines:
        for number, request in enumerate(requests):
            path, body = APIS[api](request)
            print(json.dumps({"ts": number, "path": path, "headers": {}, "request": body, **more}), file=lines)
    return file
