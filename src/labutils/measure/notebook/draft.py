"""What a notebook has found so far. The run keeps the notebook's earlier findings until these can replace them."""

from collections import Counter
from dataclasses import dataclass, field

import msgspec

from labutils.runs import disturbance
from labutils.runs.records import Findings, Group


@dataclass
class Draft:
    findings: Findings
    files: dict[str, bytes] = field(default_factory=dict)  # not written yet, by path within the run folder
    measuring: bool = False  # the last group still lacks trials
    finished: bool = False  # the notebook has said that it is at its end

    def can_replace(self, earlier: Findings) -> bool:
        """Return whether the notebook has come at least as far as it did before."""
        if self.finished:
            return True
        return not self.measuring and _contents(self.findings) >= _contents(earlier)

    def keeping_samples_of(self, earlier: Findings | None) -> Findings:
        """Return the findings, with the trials that the notebook used before with other parameters.

        The trials of a function that has been edited since are not kept: they no longer show what it does.
        """
        groups = self.findings.groups
        present_code = {group.experiment: group.code for group in groups.values()}
        counted = set(map(disturbance.trial_key, self.findings.trial_keys))
        kept: dict[str, Group] = {}
        for group_id, group in [*earlier.earlier_groups.items(), *earlier.groups.items()] if earlier else []:
            keys = [key for key in group.keys if disturbance.trial_key(key) not in counted]
            if keys and present_code.get(group.experiment, group.code) == group.code:
                already = kept[group_id].keys if group_id in kept else []
                kept[group_id] = msgspec.structs.replace(group, keys=list(dict.fromkeys(already + keys)))
        return msgspec.structs.replace(self.findings, earlier_groups=kept)


def _contents(findings: Findings) -> Counter[tuple[str, str]]:
    contents = Counter(("experiment", group.experiment) for group in findings.groups.values() if group.keys)
    contents.update(("item", name) for name, item in findings.items.items() if item.kind != "prose")
    contents.update(("claim", name) for name in findings.claims)
    return contents
