"""What the explorer and the process that sends its prompts say to each other, as one line of JSON each."""

from msgspec import Struct


class Question(Struct):
    host: str
    model: str
    text: str


class Progress(Struct, tag=True):
    text: str


class Failure(Struct, tag=True):
    text: str


class Answer(Struct, tag=True, kw_only=True):
    reused: int  # characters at the start of the text
    is_sure: bool = True  # if not, those characters were sent before, but may have been read again
    source: str  # of `reused`: "reported" or "expected"
    lines: list[str]
    warnings: list[str] = []
