"""One YAML file as plain mappings, lists and text, with the line of each key.

Scalars stay text until a setting gives them a type: to YAML, the version 12.10 is 12.1 and the
cluster 00123 is 83.
"""

from typing import Any, NoReturn

import yaml
from yaml.reader import ReaderError

from dispatch.config.errors import ConfigError, Fault, Key, Location

Tree = dict[str, Any]

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000
CHARACTERS_PER_VALUE = 100  # long text counts as many values, since aliases can repeat it too

TAG = "tag:yaml.org,2002:"


class Document:
    """Raises ConfigError if the file cannot be read to its end."""

    def __init__(self, content: bytes, file: str) -> None:
        self.file = file
        self.locations: dict[Key, Location] = {(): Location(file)}
        self.repeats: list[Fault] = []  # keys written twice in one mapping
        self._values = 0
        node = self._compose(content)
        self.root = self._value(node, (), depth=0) if node else None

    def _compose(self, content: bytes) -> yaml.Node | None:
        if len(content) > MAX_BYTES:
            self._refuse(f"larger than the limit of {MAX_BYTES // 2**20} MiB")
        try:
            self._check_nesting(content)
            node: yaml.Node | None = yaml.compose(content, yaml.CSafeLoader)
        # The text of these errors quotes the line, which may hold a secret.
        except ReaderError as error:
            line = content.count(b"\n", 0, error.position) + 1
            self._refuse(f"not UTF-8 text: {error.reason}", line)
        except yaml.MarkedYAMLError as error:
            start, mark = error.context_mark, error.problem_mark
            context = f" ({error.context} at line {start.line + 1})" if start else ""
            line = mark.line + 1 if mark else 0
            self._refuse(f"not valid YAML: {error.problem}{context}{_hint(content, line)}", line)
        return node

    def _check_nesting(self, content: bytes) -> None:
        """Composing recurses in C, where too deep a file would overflow the stack."""
        depth = 0
        for count, event in enumerate(yaml.parse(content, yaml.CSafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            self._check_limits(depth, count, event.start_mark.line + 1 if event.start_mark else 0)

    def _value(self, node: yaml.Node, key: Key, depth: int) -> object:
        self._visit(node, depth)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth)
        if isinstance(node, yaml.SequenceNode):
            self.locations |= {(*key, n): self._location(item) for n, item in enumerate(node.value)}
            return [self._value(item, (*key, n), depth + 1) for n, item in enumerate(node.value)]
        return None if node.tag == TAG + "null" else node.value

    def _mapping(self, node: yaml.Node, key: Key, depth: int) -> Tree:
        entries = self._entries(node, key, depth)
        self.locations |= {
            (*key, text): self._location(name) for text, (name, _) in entries.items()
        }
        return {
            text: self._value(value, (*key, text), depth + 1)
            for text, (_, value) in entries.items()
        }

    def _entries(
        self, node: yaml.Node, key: Key, depth: int
    ) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """A mapping's own keys, over those that it takes from others with `<<`."""
        if not isinstance(node, yaml.MappingNode):
            self._refuse("'<<' takes a mapping or a list of mappings", self._location(node).line)
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        inherited: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for name, value in node.value:
            self._visit(name, depth + 1)
            if not isinstance(name, yaml.ScalarNode):
                self._refuse("expected a key that is plain text", self._location(name).line)
            if name.tag == TAG + "merge":
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    self._visit(base, depth + 1)
                    for text, entry in self._entries(base, key, depth + 1).items():
                        inherited.setdefault(text, entry)
                continue
            if earlier := own.get(name.value):
                problem = f"written twice, which hides line {self._location(earlier[0]).line}"
                self.repeats.append(Fault(problem, (*key, name.value), self._location(name)))
            own[name.value] = name, value
        return inherited | own

    def _visit(self, node: yaml.Node, depth: int) -> None:
        """Counts what aliases expand to: they can form cycles, or multiply without end."""
        line = self._location(node).line
        text = node.value if isinstance(node, yaml.ScalarNode) else ""
        self._values += 1 + len(text) // CHARACTERS_PER_VALUE
        self._check_limits(depth, self._values, line)
        if not node.tag.startswith(TAG):
            self._refuse("YAML tags are not read: put quotes round text that begins with '!'", line)
        if "\0" in text:
            self._refuse("text may not hold a NUL character", line)

    def _check_limits(self, depth: int, values: int, line: int) -> None:
        if depth > MAX_DEPTH:
            self._refuse(f"nested deeper than the limit of {MAX_DEPTH} levels", line)
        if values > MAX_VALUES:
            self._refuse(f"more than the limit of {MAX_VALUES:,} keys and values", line)

    def _location(self, node: yaml.Node) -> Location:
        return Location(self.file, node.start_mark.line + 1)

    def _refuse(self, problem: str, line: int = 0) -> NoReturn:
        raise ConfigError(Fault(problem, location=Location(self.file, line))) from None


def _hint(content: bytes, line: int) -> str:
    """Names what an editor does not show. YAML may notice the harm a few lines late."""
    for number, text in list(enumerate(content.splitlines()[:line], 1))[-3:]:
        for character, name in (("\t", "tab"), ("\N{NO-BREAK SPACE}", "no-break space")):
            if character.encode() in text:
                return f"; line {number} has a {name}, where YAML wants a plain space"
    return ""
