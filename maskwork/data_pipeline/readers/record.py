"""One record of a file, and how its fields are found."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from maskwork.data_pipeline.origins import Origin
from maskwork.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from maskwork.data_pipeline.readers.pairs import PairFields

MAX_RECORD = 256 << 20
"""Characters in a record. A text file that is one document is streamed, and has no limit."""
TEXT_FIELDS = ("text", "txt", "content", "body", "document", "article", "raw_content", "sentence", "context", "passage")
UNDECODED = re.compile("[\ud800-\udfff]")
"""Bytes that do not decode become lone surrogates, so that they can be reported with their line."""

_ID_FIELDS = ("id", "ID", "Id", "doc_id", "docid", "document_id", "_id", "uuid")
_LONGEST_ID = 200
_TEMPLATE_FIELD = re.compile(r"\{([^{}]+)\}")


class BadRecord(UserError):
    """A fault that spoils one record and leaves the rest of the file readable."""


class Piece(NamedTuple):
    """A part of a document, short enough to tokenise at once."""

    text: str
    """Empty only for a document without text."""
    opens: bool
    """Whether it is the first of its document."""
    is_inside_word: bool = False
    """Whether it was cut from the piece before where no word ends."""
    replies: Sequence[tuple[int, int]] = ()
    """For a conversation in a chat template, which is never cut: the characters of each reply."""
    context: int = 0
    """How many of its first characters only repeat the end of the piece before, for the tokenizer to see."""
    fields: tuple[str, ...] = ()
    """For a pair, which is never cut: the query, the document and any negatives. Each is tokenised by itself."""
    origin: Origin | None = None
    """That of its document."""


Document = tuple[Origin, Iterable[str] | Piece]
"""As a reader finds it: its text in chunks of any size, or as one piece that is never cut."""


class ChatWriter(Protocol):
    """What readers need of a tokenizer's chat template."""

    @property
    def writes_tool_calls(self) -> bool: ...

    def render(
        self, messages: Sequence[dict[str, Any]], tools: Sequence[Any] | None
    ) -> tuple[str, Sequence[tuple[int, int]]]: ...


@dataclass(frozen=True)
class ReadOptions:
    """How one job reads its files. The first five are options of `data prepare`."""

    encoding: str | None = None
    format: str = "auto"
    documents: str = "file"
    text_field: str | None = None
    separator: str | None = None
    """A line that ends a document. By default `<|endoftext|>` and `end_token` do; if it is empty, none does."""
    end_token: str | None = None
    chat_template: ChatWriter | None = None
    """Without one, a conversation is read as a transcript."""
    on_bad: Callable[[BadRecord], None] | None = None
    """Without one, a bad record stops the job."""
    pair: "PairFields | None" = None
    """With it, each record is read as a pair."""
    said: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        try:
            b"a ".decode(self.encoding or "utf-8", "ignore")
        except (LookupError, UnicodeError):
            raise UserError(f"'{self.encoding}' is not an encoding. Examples: gbk, big5, cp1252, latin-1.") from None
        if "\n" in (self.separator or "").strip():
            raise UserError("--separator names one line. For blank lines between documents, give --documents block.")

    @property
    def separators(self) -> list[str]:
        lines = [self.separator] if self.separator is not None else ["<|endoftext|>", self.end_token or ""]
        return [line.strip() for line in lines if line.strip()]

    def skip(self, bad: BadRecord) -> None:
        if not self.on_bad:
            raise bad
        self.on_bad(bad)

    def say(self, message: str, level: int = logging.INFO, about: str = "") -> None:
        """Log a message once, though a file is read several times. Of those `about` one thing, only the first."""
        if (about or message) not in self.said:
            self.said.add(about or message)
            logging.getLogger(__name__).log(level, "%s", message)


class Row(dict[str, Any]):
    """A table's row. Its columns can also be named by number, from 1."""


class Missing(str):
    """A cell such as NA, which marks a missing value."""


class Record(NamedTuple):
    """A row, a JSON value, a tar's sample or a line. A field is named by a path, whose dots go into nested objects."""

    values: Any
    file: str
    line: int
    unit: str = "line"
    """What `line` counts."""
    key: str = ""
    """Its id, in a format that keeps that apart from the fields."""

    @property
    def place(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"

    @property
    def origin(self) -> Origin:
        own: object = self.key
        if not own and isinstance(self.values, dict):
            own = next((self.values[name] for name in _ID_FIELDS if name in self.values), None)
        is_usable = type(own) in (str, int) and own != ""
        return Origin(self.file, str(own)[:_LONGEST_ID] if is_usable else f"{self.unit} {self.line}")

    def bad(self, problem: str) -> BadRecord:
        return BadRecord(f"{self.place}: {problem}")

    def fields(self) -> dict[str, Any]:
        """Every path with its value, looking at the first item of each list."""
        return dict(_leaves(self.values, ""))

    def describe(self, used: Sequence[str]) -> str:
        """For the log: the fields that are used, and the other fields of text."""
        names = set(map(plain_name, fields_of(*used)))
        numbered = enumerate(self.fields().items(), start=1)
        others = [
            path for n, (path, value) in numbered if isinstance(value, str) and not names & {plain_name(path), str(n)}
        ]
        others = [path for path in others if not any(plain_name(path).startswith(f"{name}.") for name in names)]
        return f"{list(used)}" + f", and not {others!s:.300}" * bool(others)

    def first_of(self, names: Sequence[str]) -> str | None:
        """The first of these fields that the record has."""
        return next((name for name in names if list(_follow(self.values, name))), None)

    def all(self, path: str) -> list[Any]:
        """The values at a path. A list on the way gives one for each of its items."""
        if found := list(_follow(self.values, path)):
            return found
        raise self.bad(f"there is no field '{path}'. {did_you_mean(path, self.fields() or ['none']):.300}")

    def items(self, path: str) -> list[Any]:
        """A field's value, or each item of its list."""
        return [item for value in self.all(path) for item in as_list(value)]

    def texts(self, path: str) -> list[str]:
        return [self.as_text(value, path) for value in self.items(path)]

    def text(self, template: str) -> str:
        """A field's text, or a template with each {field} replaced by its text."""
        if _TEMPLATE_FIELD.search(template):
            return _TEMPLATE_FIELD.sub(lambda match: self.text(match[1]), template)
        return " ".join(self.texts(template))

    def paragraphs(self, paths: Sequence[str]) -> str:
        """Those of these fields that the record has and fills, with a blank line between them."""
        values = [(value, path) for path in paths for value in _follow(self.values, path) if not is_null(value)]
        return "\n\n".join(filter(None, (self.as_text(value, path) for value, path in values)))

    def as_text(self, value: Any, path: str) -> str:
        if is_null(value) or isinstance(value, dict | list | bytes):
            raise self.bad(f"'{path}' is {'empty (null)' if is_null(value) else type(value).__name__}, not text.")
        if not str(value).isascii() and UNDECODED.search(str(value)):
            raise self.bad("it holds bytes or escapes that are not valid in the file's encoding.")
        return "" if isinstance(value, Missing) else str(value)


def fields_of(*templates: str | None) -> list[str]:
    """The fields that these templates or plain names use."""
    return [name for template in filter(None, templates) for name in _TEMPLATE_FIELD.findall(template) or [template]]


def plain_name(name: str) -> str:
    """A field's name, without the differences that people do not mean."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def is_null(value: Any) -> bool:
    return value is None or value != value  # Only NaN differs from itself.


def _follow(values: Any, path: str) -> Iterator[Any]:
    if isinstance(values, list):
        for item in values:
            yield from _follow(item, path)
    elif isinstance(values, dict) and path in values:
        yield values[path]
    elif isinstance(values, dict):
        numbered = enumerate(values.values() if isinstance(values, Row) else (), start=1)
        by_name = {plain_name(str(key)): value for key, value in (*numbered, *values.items())}
        head, _, rest = path.partition(".")
        if plain_name(path) in by_name:
            yield by_name[plain_name(path)]
        elif rest and plain_name(head) in by_name:
            yield from _follow(by_name[plain_name(head)], rest)


def _leaves(values: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(values, dict):
        for key, value in values.items():
            yield from _leaves(value, f"{path}.{key}" if path else key)
    elif isinstance(values, list) and values:
        yield from _leaves(values[0], path)
    elif path:
        yield path, values
