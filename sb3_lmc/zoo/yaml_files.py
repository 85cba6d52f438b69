"""Reads zoo configs and sweep files. It rejects repeated keys, and leaves unquoted values to be typed by their use."""

import os
from pathlib import Path
from typing import Any

import yaml

from sb3_lmc.common.checks import InputError
from sb3_lmc.zoo.values import Word, plain

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000


class _Loader(yaml.SafeLoader):
    """Keeps each value without quotes or a tag as a `Word`. A key is text, or a `Word` if it may be a number."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        unquoted = kind is yaml.ScalarNode and implicit[0] and value != "<<"
        return "!word" if unquoted else super().resolve(kind, value, implicit)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        return {self._key(key): self.construct_object(value, deep) for key, value in node.value}

    def _key(self, node: yaml.ScalarNode) -> Any:
        is_number = node.tag == "!word" and type(Word(node.value).reading()) in (int, float)
        return Word(node.value) if is_number else node.value


_Loader.add_constructor("!word", lambda _, node: Word(node.value))


def _check_nodes(root: yaml.Node) -> None:
    """Refuse a repeated key, which PyYAML would drop in silence, and aliases that expand without bound."""
    pending, count = [root], 1
    while pending:
        node = pending.pop()
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise ValueError(f"the key on line {line} must be a name, not a list or a mapping.")
                if key.value in lines:
                    raise ValueError(f"duplicate key {key.value!r}, on lines {lines[key.value]} and {line}. Keep one.")
                lines[key.value] = line
                children.append(value)
        count += len(children)
        if count > MAX_VALUES:
            raise ValueError(f"it expands to more than {MAX_VALUES:,} values. Check its aliases, or split it.")
        pending += children


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The mapping that a YAML file holds. A byte-order mark and Windows line ends are fine."""
    return plain(read_words(path))


def read_words(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The same, with the values that have no quotes left as `Word`s, to be read once their use is known."""
    with Path(path).open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a config. Is it the right file?")
    try:
        loader = _Loader(raw)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise ValueError("it must hold lines of the form `key: value`.")
        _check_nodes(root)
        return loader.construct_document(root)
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not UTF-8 text (see position {error.position}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        where = str(error).replace("<byte string>", str(path))
        raise InputError(
            f"{path} is not valid YAML: {where}\nTabs and non-breaking spaces are common causes."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from error
