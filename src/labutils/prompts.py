"""Prompts of a chosen size in tokens, for a server that has no tokenizer to ask.

A conversation is a list of texts: the system prompt, then user and assistant in turn.
"""

import random
import re
import secrets
from collections.abc import Sequence
from functools import lru_cache
from os.path import commonprefix

import msgspec

from labutils.words import WORDS

ARTICLE_SENTENCE = "あなたは製造業向けの技術文書レビュアーです。"  # the system prompt that article 1 repeats
QUESTION = "say good"
ANSWER = "good"
LONG_QUESTION = "say every number from one to one thousand, in words"  # keeps a real model talking
_ARTICLE_RUN = re.compile(f"[{ARTICLE_SENTENCE}]+")
_OTHER_WORD = dict(zip(WORDS, WORDS[1:] + WORDS[:1], strict=True))


def nonce() -> str:
    """Never seeded: servers keep old prompts. Digits, because every such run takes the same tokens."""
    return f"{secrets.randbelow(10**18):018d}"


def filler(words: int, source: random.Random) -> str:
    """Whole shuffles of the word list, so that the size is exact even where a word takes two tokens."""
    chosen: list[str] = []
    while len(chosen) < words:
        chosen += source.sample(WORDS, len(WORDS))
    return " ".join(chosen[:words])


def messages(texts: Sequence[str]) -> list[dict[str, str]]:
    return [
        {"role": "system" if index == 0 else "user" if index % 2 else "assistant", "content": text}
        for index, text in enumerate(texts)
    ]


@lru_cache(maxsize=1024)
def _units(text: str) -> tuple[int, int]:
    rest = _ARTICLE_RUN.sub("", text)
    return len(rest.split()), len(text) - len(rest)


class Sizer(msgspec.Struct, kw_only=True):
    """How one model turns our text into tokens. Sizes from it are expected, never reported."""

    smallest: int  # tokens in [nonce, QUESTION], the template's own included
    per_message: float
    per_word: float
    per_character: float  # of the article's sentence

    def _text(self, text: str) -> float:
        words, characters = _units(text)
        return words * self.per_word + characters * self.per_character

    def size(self, texts: Sequence[str]) -> int:
        frame = self.smallest - self._text(f"nonce {QUESTION}") + (len(texts) - 2) * self.per_message
        return round(frame + sum(map(self._text, texts)))

    def _start_of(self, texts: Sequence[str], index: int) -> float:
        # What follows the last text, the assistant's header, is about one message's wrapping.
        return self.size(texts[: index + 1]) - self._text(texts[index]) - self.per_message

    def shared(self, before: Sequence[str], after: Sequence[str]) -> int:
        """Tokens of `before` that a perfect prefix cache would reuse for `after`."""
        for index, (old, new) in enumerate(zip(before, after, strict=False)):
            if old != new:
                same = commonprefix([old, new]).rpartition(" ")[0] if " " in old else commonprefix([old, new])
                if index == 0 and not same:
                    return 0
                return max(0, round(self._start_of(before, index) + self._text(same)))
        return min(self.size(before), self.size(after))

    def edit(self, texts: Sequence[str], at_token: int) -> list[str]:
        """Change the word at that token, keeping the size. At the very head, put an X before it all."""
        index, start = 0, self._start_of(texts, 0)
        while index < len(texts) - 1 and start + self._text(texts[index]) <= at_token:
            start += self._text(texts[index]) + self.per_message
            index += 1
        words = texts[index].split(" ")
        place = min(len(words) - 1, max(0, round((at_token - start) / self.per_word)))
        words[place] = _OTHER_WORD.get(words[place], f"X{words[place]}")
        return [*texts[:index], " ".join(words), *texts[index + 1 :]]
