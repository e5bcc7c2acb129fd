"""Reading and writing YAML: of bounded size, without repeated keys, and with numbers as people mean them."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from maskwork.config.run import properties_of
from maskwork.config.section import Key
from maskwork.errors import UserError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

_INT, _FLOAT, _NULL, _STR, _MERGE = (f"tag:yaml.org,2002:{name}" for name in ("int", "float", "null", "str", "merge"))
# PyYAML reads 0010 as octal, 1:30 as 90, and 1e-3 as text. These patterns replace its own.
_NUMBERS = {
    _INT: re.compile(r"[-+]?(?:\d[\d_]*|0x[\da-fA-F][\da-fA-F_]*|0b[01][01_]*)$"),
    _FLOAT: re.compile(r"[-+]?(?:(?:\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(?:[eE][-+]?\d+)?|\.(?:inf|Inf|INF|nan|NaN|NAN))$"),
}
_UNDECLARED_TEXT = ("extends", "objective.query_prompt", "objective.document_prompt")
"""Keys of text that are no field of `Settings`, and so have no `Key` flags."""


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag not in _NUMBERS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' appears twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes a text that either `_Loader` or plain PyYAML would read as a number."""


def _integer(loader: _Loader, node: yaml.ScalarNode) -> int:
    digits = node.value.replace("_", "")
    return int(digits, 0 if re.match(r"[-+]?0[xb]", digits) else 10)


_Loader.add_constructor(_INT, _integer)
for _tag, _pattern in _NUMBERS.items():
    yaml.add_implicit_resolver(_tag, _pattern, list("-+.0123456789"), _Loader, _Dumper)


def usual_key(key: str) -> str:
    """The key whose rules this one shares: a phase's keys are the run's, and a set of `data.valid` is a source."""
    key = key.removeprefix("phases.")
    if in_set := re.fullmatch(r"data\.valid(?:\..+?(\.(?:path|input|target|negatives|prefix|objective\..*))?)?", key):
        return f"data.train{in_set[1] or ''}"
    return key


def is_text(key: str) -> bool:
    """Whether this key's value is a path or a name even where YAML would read a number or a date."""
    return usual_key(key) in _UNDECLARED_TEXT or bool(
        properties_of(usual_key(key)) & (Key.TEXT | Key.READS | Key.WRITES)
    )


def dump_yaml(values: Mapping[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse_yaml(content: str | bytes, origin: str, key: str = "") -> Any:
    """The value of the dotted `key`, or without one a whole configuration. `origin` names it in messages."""
    if len(content) > MAX_BYTES:
        raise UserError(f"{origin:.80} is over {MAX_BYTES:,} bytes, too large for a configuration.")
    try:
        _check_size(content, origin)
        loader = _Loader(content)
        root = loader.get_single_node()
        return root and loader.construct_document(_with_text_kept(root, key))
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a password.
        mark = error.problem_mark
        place = f", at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        hint = " In a list, put a URL that has a query in quotes." if "'?'" in problem else ""
        raise UserError(f"{origin:.200} is not valid YAML: {problem}{place}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin:.200} is not valid YAML: {error}") from None


def _with_text_kept(node: yaml.Node, key: str) -> yaml.Node:
    """The node, with the values that are text marked as such."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_with_text_kept(item, key) for item in node.value], node.start_mark)
    if isinstance(node, yaml.MappingNode):
        entries = [
            (name, _with_text_kept(value, key if name.tag == _MERGE else f"{key}.{name.value}".lstrip(".")))
            for name, value in node.value
        ]
        return yaml.MappingNode(node.tag, entries, node.start_mark)
    return yaml.ScalarNode(_STR, node.value) if is_text(key) and node.tag != _NULL else node


def _check_size(content: str | bytes, origin: str) -> None:
    """Count on the event stream, where deep nesting cannot overflow the stack and aliases cost nothing."""
    count = 0
    opened: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            anchored[event.anchor] = MAX_VALUES + 1  # An alias inside its own anchor never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = count - start
        count += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise UserError(f"{origin:.80} is nested more than {MAX_DEPTH} levels deep.")
        if count > MAX_VALUES:
            raise UserError(f"{origin:.80} expands to more than {MAX_VALUES:,} values.")
