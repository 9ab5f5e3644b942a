"""Turns a chat into a prompt. Each template keeps the real one's order of parts, in words of our own."""

import json
from collections import namedtuple

# `source` is what /api/show gives as the template.
Template = namedtuple("Template", "render source is_jinja", defaults=[False])


def _turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def _paragraphs(*texts):
    return "\n\n".join(text for text in texts if text)


def _tool_list(tools):
    if not tools:
        return ""
    return "\n".join(["You can call these functions:", *(json.dumps(tool, ensure_ascii=False) for tool in tools)])


def _text(message, with_thinking=False):
    text = message.get("content") or ""
    if with_thinking and message.get("thinking"):
        text = f"<think>{message['thinking']}</think>{text}"
    for call in message.get("tool_calls") or []:
        text += f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>"
    return text


def _collate(messages):
    """Do as Ollama does for a Go template: gather all system text, and join neighbours of one role."""
    system = _paragraphs(*(_text(message) for message in messages if message["role"] == "system"))
    joined = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] != "tool":
            joined[-1] = joined[-1] | {"content": _paragraphs(joined[-1].get("content"), message.get("content"))}
        else:
            joined.append(message)
    return system, [message for message in joined if message["role"] != "system"]


def _history(messages):
    """Thinking is kept only after the last user message."""
    last_user = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
    return "".join(
        _turn(message["role"], _text(message, with_thinking=index > last_user))
        for index, message in enumerate(messages)
    )


def _system_turn(*texts):
    return _turn("system", _paragraphs(*texts)) if any(texts) else ""


def qwen3(messages, tools, think):
    """This tag thinks whatever `think` says."""
    system, messages = _collate(messages)
    return _system_turn(system, _tool_list(tools)) + _history(messages) + "<|im_start|>assistant\n<think>\n"


def qwen35(messages, tools, think):
    """Tools come before the system text, and a later system message stays where it is."""
    system = ""
    if messages[0]["role"] == "system":
        system, messages = _text(messages[0]), messages[1:]
    opening = "<think>\n" if think else "<think>\n\n</think>\n\n"
    return _system_turn(_tool_list(tools), system) + _history(messages) + f"<|im_start|>assistant\n{opening}"


def llama32(messages, tools, think):
    """Tools are printed only if the last message is the user's, and then in that message."""
    system, messages = _collate(messages)
    advice = "Use the result of a tool call to answer the question." if tools else ""
    prompt = _system_turn("Your knowledge ends in December 2023.", system, advice)
    for message in messages:
        carries_tools = message is messages[-1] and message["role"] == "user"
        prompt += _turn(message["role"], _paragraphs(_tool_list(tools) if carries_tools else "", _text(message)))
    return prompt + "<|im_start|>assistant\n"


def builtin(messages, tools, think):
    """The effort comes first, and all thinking is kept."""
    system, messages = _collate(messages)
    effort = _turn("effort", think) if isinstance(think, str) else ""
    history = "".join(_turn(message["role"], _text(message, with_thinking=True)) for message in messages)
    return effort + _system_turn(system, _tool_list(tools)) + history + "<|im_start|>assistant\n"


def jinja(messages, tools, think):
    first, *rest = messages
    opening = _turn(first["role"], _paragraphs(_text(first), _tool_list(tools)))
    return opening + _history(rest) + "<|im_start|>assistant\n"


_GO_SOURCE = "{{ .System }}{{ .Tools }}{{ range .Messages }}{{ .Role }}{{ .Content }}{{ end }}"
TEMPLATES = {
    "qwen3": Template(qwen3, _GO_SOURCE),
    "qwen3.5": Template(qwen35, "{{ .Prompt }}"),  # its renderer is built into Ollama
    "llama3.2": Template(llama32, _GO_SOURCE),
    "builtin": Template(builtin, _GO_SOURCE),
    "jinja": Template(jinja, "{% for message in messages %}{{ message.role }}{{ message.content }}{% endfor %}", True),
}
