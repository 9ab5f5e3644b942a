"""Where a model resumes reading after an edit, going by a few measured edits."""

from dataclasses import dataclass

SLACK = 48  # tokens by which a server may resume before an edit that we placed by words
LARGEST_BATCH = 2_100  # checkpoints near the end move with it; those further back stand at fixed places


@dataclass(frozen=True)
class Edit:
    back: int  # tokens from the edit to the end of the prompt
    read: int  # tokens that the server read again
    lost_all: bool

    @property
    def is_exact(self) -> bool:
        return not self.lost_all and self.read <= self.back + max(SLACK, self.back / 20)


@dataclass(frozen=True)
class Resume:
    tokens: int  # of the prompt that was edited
    edits: tuple[Edit, ...]  # from the end backwards
    source: str  # "reported" by the server, or "inferred" from its time

    @property
    def is_plain(self) -> bool:
        """Whether every edit cost only what follows it."""
        return all(edit.is_exact for edit in self.edits)

    @property
    def furthest_kept(self) -> int:
        """How far back an edit is known to keep a part of the cache. Its checkpoint serves any edit up to there."""
        kept = [edit for edit in self.edits if not edit.lost_all]
        by_checkpoint = [edit.read for edit in kept if self.source == "reported"]
        return max([edit.back for edit in kept] + by_checkpoint, default=0)

    @property
    def nearest_lost(self) -> int | None:
        """How far back an edit first cost the whole prompt, if any did."""
        return min((edit.back for edit in self.edits if edit.lost_all), default=None)

    def cached(self, position: int, length: int) -> int:
        """Return the tokens expected to be reused if a prompt of `length` is edited at `position`."""
        back = length - position
        if self.is_plain or back <= 0:
            return position
        for edit in self.edits:
            if edit.is_exact and back <= edit.back:
                return position
            if not (edit.lost_all or edit.is_exact) and back <= edit.read <= LARGEST_BATCH:
                return max(0, length - edit.read)
        far = [edit for edit in self.edits if edit.read > LARGEST_BATCH and not (edit.lost_all or edit.is_exact)]
        spacing = min((self.tokens - edit.read for edit in far), default=0)
        return position // spacing * spacing if spacing > 0 else 0
