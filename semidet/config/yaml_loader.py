"""A YAML loader that preserves the meaning of settings as they were typed.

YAML 1.1 reads `0100` as 64, `1:30` as 90, the directory `2024-05-01` as a date and the class `no` as false,
and PyYAML keeps only the last value of a repeated key.
"""

import re
from typing import Any

import yaml

# Keys whose values are paths or names, even if they look like numbers or booleans.
TEXT_KEYS = frozenset(
    {"labeled", "unlabeled", "val", "images", "pool_sample", "start_from", "teacher", "out", "config"}
    | {"model", "backbone", "weights", "second_opinion", "unflipped", "class_map", "ignore_classes"}
)
NULL_PATTERN = re.compile(r"(~|null|Null|NULL|)\Z")
_TAG_PREFIX = "tag:yaml.org,2002:"
_SCALAR_PATTERNS = {
    "null": NULL_PATTERN,
    "bool": re.compile(r"(true|false|yes|no|on|off)\Z", re.IGNORECASE),
    "int": re.compile(r"[-+]?[0-9]+(_[0-9]+)*\Z"),
    "float": re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?\Z"),
    "merge": re.compile(r"<<\Z"),
}


class SettingsLoader(yaml.SafeLoader):
    """Resolves only null, booleans and decimal numbers. Every other scalar is a string."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG_PREFIX + name, pattern) for name, pattern in _SCALAR_PATTERNS.items()]
    }

    def load_value(self, key: str | None = None) -> Any:
        """Load the document: the value of the setting `key`, or else a mapping of settings."""
        if (node := self.get_single_node()) is None:
            return None
        return self.construct_document(_tag_as_text(node) if key in TEXT_KEYS else node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        line_by_key: dict[str, int] = {}
        for key_node, _ in node.value:
            key, line = str(key_node.value), key_node.start_mark.line + 1
            if key in line_by_key:
                raise yaml.YAMLError(
                    f"the key {key!r} is given twice, on lines {line_by_key[key]} and {line}"
                )
            line_by_key[key] = line
        self.flatten_mapping(node)
        pairs = [
            (key, _tag_as_text(value) if str(key.value) in TEXT_KEYS else value) for key, value in node.value
        ]
        return super().construct_mapping(yaml.MappingNode(node.tag, pairs), deep)


SettingsLoader.add_constructor(_TAG_PREFIX + "int", lambda _, node: int(node.value))


def _tag_as_text(node: yaml.Node, is_list_item: bool = False) -> yaml.Node:
    """Return `node` with its scalars tagged as strings. Outside a list, null still means "unset"."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_tag_as_text(item, is_list_item=True) for item in node.value])
    if isinstance(node, yaml.MappingNode):
        pairs = [tuple(_tag_as_text(item, is_list_item=True) for item in pair) for pair in node.value]
        return yaml.MappingNode(node.tag, pairs)
    if isinstance(node, yaml.ScalarNode) and (is_list_item or node.tag != _TAG_PREFIX + "null"):
        return yaml.ScalarNode(_TAG_PREFIX + "str", node.value, node.start_mark)
    return node
