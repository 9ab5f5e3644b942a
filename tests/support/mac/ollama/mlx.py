"""The runner of safetensors models: all conversations share one prefix tree, which grows with use."""

from dataclasses import dataclass, field

from support.mac.ollama import ApiError
from support.mac.ollama.tokens import shared_length

STORED_LIMIT = 8 * 2**30
SNAPSHOT_STEP = 8192
EMPTY_PREFILL_S = 2e-5


@dataclass(eq=False)
class Node:
    tokens: list  # from its parent's end to its own
    end: int
    parent: "Node | None" = None
    children: dict = field(default_factory=dict)  # by their first token
    has_snapshot: bool = False


class Mlx:
    command = ("ollama", "runner", "--mlx-engine")

    def __init__(self, build):
        self._build = build
        self._root = Node([], 0)
        self._nodes = []  # the least recently used first

    def held_bytes(self):
        return self._build.weights + self._build.buffers + self._size(self._nodes)

    reported_bytes = held_bytes

    def render(self, template, messages, tools, think, truncate):
        return template.render(messages, tools, think)

    def fit(self, tokens, truncate):
        """Never cut: num_ctx is only advice, and the model's own maximum is the limit."""
        most = self._build.context
        if len(tokens) >= most:
            problem = f"input length ({len(tokens)} tokens) exceeds the model's maximum context length ({most} tokens)"
            raise ApiError(400, problem)
        return tokens

    def read(self, tokens, reply):
        """Return the cached tokens, the seconds that the prefill timer sees, and those that it does not."""
        path = self._match(tokens[:-1])
        cached = matched = path[-1].end if path else 0
        whole = tokens + reply
        if self._build.is_hybrid:
            cached = max((node.end for node in path if node.has_snapshot), default=0)
            # The snapshot at `matched` is why the second edit at one place is cheap.
            for place in {matched, *range(SNAPSHOT_STEP, len(tokens), SNAPSHOT_STEP), len(tokens) - 4, len(whole)}:
                if place > cached:
                    self._add(whole[:place])[-1].has_snapshot = True
        self._activate(self._add(whole))
        # The timer starts after the restore, and stops before the last token.
        speed = self._build.speed
        return cached, EMPTY_PREFILL_S + speed.reading(cached, len(tokens) - 1), speed.energy_per_request

    def _size(self, nodes):
        build = self._build
        return sum(len(node.tokens) * build.kv_per_token + node.has_snapshot * build.recurrent_bytes for node in nodes)

    def _match(self, tokens):
        """Return the nodes that hold the longest stored prefix, splitting the last one where it ends."""
        node, path = self._root, []
        while node.end < len(tokens) and (child := node.children.get(tokens[node.end])):
            shared = shared_length(child.tokens, tokens[node.end : child.end])
            node = child if shared == len(child.tokens) else self._split(child, shared)
            path.append(node)
        return path

    def _attach(self, parent, tokens):
        node = parent.children[tokens[0]] = Node(tokens, parent.end + len(tokens), parent)
        self._nodes.append(node)
        return node

    def _split(self, node, length):
        head = self._attach(node.parent, node.tokens[:length])
        node.tokens, node.parent = node.tokens[length:], head
        head.children[node.tokens[0]] = node
        return head

    def _add(self, tokens):
        path = self._match(tokens)
        last = path[-1] if path else self._root
        if last.end < len(tokens):
            path.append(self._attach(last, tokens[last.end :]))
        return path

    def _activate(self, path):
        """Mark the path as just used, and drop the oldest other branches until they fit the limit."""
        active = set(path)
        others = [node for node in self._nodes if node not in active]
        while self._size(others) > STORED_LIMIT:
            leaf = next(node for node in others if not node.children)
            del leaf.parent.children[leaf.tokens[0]]
            others.remove(leaf)
        self._nodes = others + path
