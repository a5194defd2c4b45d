"""Strict YAML, of a size that is quick to read."""

from pathlib import Path
from typing import Any

import yaml

from medpriv.support.errors import MedprivError
from medpriv.support.files import MOST_DEPTH
from medpriv.support.limits import require_within

_MOST_BYTES, _MOST_KEYS, _MOST_VALUES = 4_000_000, 10_000, 100_000
_LONGEST_NUMBER = 400
_CHARACTERS_A_VALUE = 100  # Long text counts as several values, since aliases can repeat it too.


class _StrictLoader(yaml.SafeLoader):
    """Refuses a key that appears twice, and stops reading as soon as a limit is passed."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._depth = self._keys = self._values = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        is_alias = self.check_event(yaml.AliasEvent)
        self._keys += isinstance(parent, yaml.MappingNode) and index is None
        require_within("the number of keys", self._keys, _MOST_KEYS)
        self._depth += 1
        require_within("the depth of nesting", self._depth, MOST_DEPTH)
        node = super().compose_node(parent, index)
        assert node is not None
        self._count(node, self._depth, whole=is_alias)
        self._depth -= 1
        return node

    def _count(self, node: yaml.Node, depth: int, *, whole: bool) -> None:
        """An alias counts as all that it stands for."""
        self._values += 1
        if isinstance(node, yaml.ScalarNode):
            self._values += len(node.value) // _CHARACTERS_A_VALUE
            if node.tag.endswith((":int", ":float")):
                require_within("the length of a number", len(node.value), _LONGEST_NUMBER)
        elif whole:
            if node.end_mark is None:
                raise yaml.YAMLError("an alias stands for a group that holds it")
            require_within("the depth of nesting", depth, MOST_DEPTH)
            for entry in node.value:
                for child in entry if isinstance(entry, tuple) else [entry]:
                    self._count(child, depth + 1, whole=True)
        require_within("the number of values, with aliases expanded,", self._values, _MOST_VALUES)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set[str]()
        for key in (key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key in seen:  # YAML would let a second epsilon silently replace the first.
                raise yaml.YAMLError(f"the key {key} appears twice")
            seen.add(key)
        return node


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        require_within("its size in bytes", len(text), _MOST_BYTES)
        return yaml.load(text, _StrictLoader)
    except MedprivError as error:
        raise MedprivError(f"{source}: {error}.") from None
    # The last three are how PyYAML meets a value that does not fit its tag, as in "!!bool 7".
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise MedprivError(f"{source}: not valid YAML: {error}") from error


def read_yaml(path: Path) -> Any:
    with path.open("rb") as stream:
        return parse_yaml(stream.read(_MOST_BYTES + 1), str(path))
