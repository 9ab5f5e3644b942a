"""A made-up coding conversation, with the parts that agents change while they work."""

from dataclasses import dataclass, replace

from labutils.clients.usage import Json
from labutils.measure.trial import Trial

NAMES = ("bash", "edit", "read", "write")


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def assistant(text: str, **more: object) -> Json:
    return {"role": "assistant", "content": text, **more}


@dataclass(frozen=True)
class CodingConversation:
    """The system prompt is status, rules, date and skills, in that order. Tools and history follow it."""

    rules: str
    skills: tuple[str, ...]
    tools: tuple[str, ...] = NAMES
    tool_text: str = ""
    history: tuple[Json, ...] = ()
    status: str = "09:00"
    date: str = "2026-10-06"
    effort: str | None = None
    effort_for_template: bool = False  # llama-server and vLLM hand a template only chat_template_kwargs
    native_tools: bool = True  # False lists them in the system prompt, for a model that takes none

    def but(self, **changes: object) -> "CodingConversation":
        return replace(self, **changes)  # type: ignore[arg-type]

    def then(self, *messages: Json) -> "CodingConversation":
        return self.but(history=(*self.history, *messages))

    def rewritten(self, index: int, text: str) -> "CodingConversation":
        history = list(self.history)
        history[index] = history[index] | {"content": text}
        return self.but(history=tuple(history))

    def request(self) -> Json:
        system = f"time: {self.status}\n{self.rules}\ndate: {self.date}\nskills:\n" + "\n".join(self.skills)
        schema = {"type": "object", "properties": {"path": {"type": "string"}}}
        tools = [{"name": name, "description": self.tool_text, "parameters": schema} for name in self.tools]
        request: Json = {"reasoning_effort": self.effort}
        if self.effort and self.effort_for_template:
            request["chat_template_kwargs"] = {"reasoning_effort": self.effort}
        if self.native_tools:
            request["tools"] = [{"type": "function", "function": tool} for tool in tools]
        else:
            system += "".join(f"\n{name}: {self.tool_text}" for name in self.tools)
        return request | {"messages": [{"role": "system", "content": system}, *self.history]}


def coding_conversation(
    trial: Trial, head: int, turns: int, turn_tokens: int, tools: bool, effort: bool
) -> CodingConversation:
    """Make a conversation in which, each turn, the user asks and the model thinks, reads a file and answers.

    The last turn ends with the file, before the answer.
    """
    words = trial.filler
    talk = CodingConversation(
        rules=words(head * 2 // 5),
        skills=tuple(f"- {name}: {words(head // 15)}" for name in ("build", "check", "test")),
        tool_text=words(head // 20),
        effort="low" if effort else None,
        effort_for_template=trial.connection.client.server.kind in ("llama-server", "vllm", "sglang"),
        native_tools=tools,
    )
    for turn in range(turns):
        call = {"id": f"call{turn:05d}", "type": "function", "function": {"name": "read", "arguments": '{"path":"a"}'}}
        file = words(max(20, turn_tokens - 120))
        reads = [assistant("", tool_calls=[call]), {"role": "tool", "tool_call_id": call["id"], "content": file}]
        asks, shows = reads if tools else [assistant("read a"), user(file)]
        thinking = {"reasoning_content": words(24)} if effort else {}
        if turn > 0:
            talk = talk.then(assistant("good"))
        talk = talk.then(user(words(12)), asks | thinking, shows)
    return talk
