"""Reads a --config file: YAML whose keys are flags.

A scalar is passed on as it is written, to be parsed as on the command line. YAML's own types would turn the name 3.10
into 3.1, and the key 0123 into 83.
"""

import json
import os
import re
from dataclasses import dataclass

import yaml

_MAX_BYTES = 2**20
_NULL = "tag:yaml.org,2002:null"


class ConfigFileError(Exception):
    pass


@dataclass(frozen=True)
class Entry:
    key: str
    words: list[str]  # a scalar, the items of a list, or a mapping as JSON
    is_list: bool
    value_json: str | None  # of a list or a mapping
    where: str


class _Loader(yaml.SafeLoader):
    """Reads 1e6 as a number and a date as text, as JSON and YAML 1.2 do."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_config_file(path: str) -> list[Entry]:
    """Return the entries that have a value. Of a repeated key, the last counts."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it has over {_MAX_BYTES:,} bytes")
        return _entries(_Loader(data), path)
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a key
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "alias" in problem or "tag" in problem:  # these quote the value
            problem = "a value that starts with * or ! needs quotes"
        raise ConfigFileError(f"{path}{line} is not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigFileError(f"{path} is not text in UTF-8: {error.reason} at position {error.position}") from None
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise ConfigFileError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _entries(loader: _Loader, path: str) -> list[Entry]:
    root = loader.get_single_node()
    if root is None or root.tag == _NULL:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("it must map flags to values, in lines such as `max-model-len: 8192`")
    loader.flatten_mapping(root)
    entries = []
    for name, (key, node) in {str(key.value): (key, node) for key, node in root.value}.items():
        is_list = isinstance(node, yaml.SequenceNode)
        items = node.value if is_list else [node]
        is_blank = not items or any(each.tag == _NULL and not each.value for each in items)
        if is_blank and name.strip("-").replace("_", "-") == "api-key":
            raise ValueError("api-key is blank, as a template's unset variable leaves it. Set it, or leave it out")
        if words := [_word(loader, each) for each in items if each.tag != _NULL]:
            value_json = None if isinstance(node, yaml.ScalarNode) else _as_json(loader, node)
            entries.append(Entry(name, words, is_list, value_json, f"{path}, line {key.start_mark.line + 1}"))
    return entries


def _word(loader: _Loader, node: yaml.Node) -> str:
    return str(node.value) if isinstance(node, yaml.ScalarNode) else _as_json(loader, node)


def _as_json(loader: _Loader, node: yaml.Node) -> str:
    """Encode piece by piece, since aliases can make a small file expand without end."""
    pieces, size = [], 0
    for piece in json.JSONEncoder(ensure_ascii=False).iterencode(loader.construct_document(node)):
        pieces.append(piece)
        if (size := size + len(piece)) > _MAX_BYTES:
            raise ValueError(f"the value in line {node.start_mark.line + 1} has over {_MAX_BYTES:,} characters")
    return "".join(pieces)
