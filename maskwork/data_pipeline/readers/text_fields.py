"""Which fields of a file's records hold the text, and the documents that they give."""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from maskwork.data_pipeline.readers.chats import chat_fields, conversation, is_chat
from maskwork.data_pipeline.readers.record import (
    TEXT_FIELDS,
    BadRecord,
    Document,
    Piece,
    ReadOptions,
    Record,
    as_list,
    fields_of,
    is_null,
    plain_name,
)

_MAX_NAMED = 100
"""Fields of a file that the log names. Records with keys of their own would flood it."""
_LOOK_AHEAD = 16
"""Records among which a field of a usual name is looked for, if the first has none."""
_ALPACA = ("instruction", "input", "context", "output", "response")


def field_documents(records: Iterator[Record], kind: str, options: ReadOptions) -> Iterator[Document]:
    """A document for each value of the text field, which is chosen at the first record that shows it."""
    head = list(islice(records, 1))
    if head and not options.text_field and not head[0].first_of(TEXT_FIELDS) and not chat_fields(head[0]):
        head += islice(records, _LOOK_AHEAD)
    typical = next((record for record in head[1:] if record.first_of(TEXT_FIELDS) and not is_chat(record.values)), None)
    fields: list[str] = []
    seen: set[str] = set()
    texts: Sequence[str | Piece]
    for record in chain(head, records):
        if isinstance(record.values, list) and is_chat(record.values) and not options.text_field:
            record = record._replace(values={"messages": record.values})
        try:
            if isinstance(record.values, str):
                options.say(f"Reading {record.file} and any like it as {kind}, one document a string.", about="strings")
                texts = [record.as_text(record.values, "the record")]
            elif len(fields := fields or _text_fields(typical or record, kind, options)) > 1:
                texts = [record.paragraphs(_ALPACA)]
            elif "{" in fields[0]:
                texts = [record.text(fields[0])]
            else:
                texts = _documents_at(fields[0], record, options)
        except BadRecord as bad:
            options.skip(bad)
        else:
            if isinstance(record.values, dict) and not record.values.keys() <= seen and len(seen) < _MAX_NAMED:
                _name_later_fields(record, fields, seen, options)
            for text in texts:
                yield record.origin, text if isinstance(text, Piece) else [text]


def _documents_at(path: str, record: Record, options: ReadOptions) -> list[str | Piece]:
    """A conversation is one document. So is a list of strings, a line each."""
    if isinstance(record.values, dict) and type(text := record.values.get(path)) is str:  # as nearly always
        return [record.as_text(text, path)]
    texts: list[str | Piece] = []
    for value in map(as_list, record.all(path)):
        if is_chat(value):
            form = "in the tokenizer's chat template" if options.chat_template else "as a transcript, with no template"
            options.say(f"{record.place}: the conversation in '{path}' is one document, {form}.", about="chat")
            texts.append(conversation(value, record, path, options))
        elif _are_ids(value):
            raise record.bad(f"'{path}' looks like token ids. Give the text that they were made from.")
        else:
            if len(value) > 1:
                options.say(f"{record.place}: joining the list '{path}' into one document.", about="list")
            texts.append("\n".join(record.as_text(item, path) for item in value))
    if len(texts) > 1:
        options.say(f"{record.place}: each of the {len(texts)} values of '{path}' is a document.", about="values")
    return texts


def _are_ids(value: object) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(type(item) is int for item in value)


def _name_later_fields(record: Record, fields: list[str], seen: set[str], options: ReadOptions) -> None:
    """Warn of unread text in fields that were absent or null until now. The log has named the first record's."""
    new = {key: value for key, value in record.values.items() if key not in seen and not is_null(value)}
    used = set(map(plain_name, _ALPACA if len(fields) > 1 else fields_of(*fields)))
    unread = [key for key, value in new.items() if isinstance(value, str) and plain_name(key) not in used]
    if seen and unread:
        message = f"{record.place}: there is text in {unread!s:.300} too, which is not read. See --text-field."
        options.say(message, logging.WARNING, about=f"unread {unread}")
    seen.update(new)


def _text_fields(record: Record, kind: str, options: ReadOptions) -> list[str]:
    """The one field with the text, or the several of an instruction and its answer."""
    strings = [path for path, value in record.fields().items() if isinstance(value, str | None)]
    names = {path: plain_name(path.rpartition(".")[2]) for path in record.fields()}
    # The shallowest wins: SQuAD's `context`, not the `text` of an answer within it.
    ranks = {path: (path.count("."), TEXT_FIELDS.index(name)) for path, name in names.items() if name in TEXT_FIELDS}
    chats = chat_fields(record)
    for chat in chats:  # It takes the place of its messages' fields, and with a template that of any other text.
        ranks = {path: rank for path, rank in ranks.items() if not path.startswith(f"{chat}.")}
        ranks[chat] = (
            -1 if options.chat_template and len(chats) == 1 else chat.count(".") + 1,
            TEXT_FIELDS.index("content"),
        )
    if is_chat([record.values]):
        options.say(
            f"{record.place}: the record is one message of a chat, so each message becomes a document. To keep a "
            'conversation together, make it one record: {"messages": [...]}.',
            logging.WARNING,
            about="message",
        )
    if options.text_field:
        chosen = [options.text_field]
    elif record.first_of(["text", "instruction"]) == "instruction" and record.first_of(["output", "response"]):
        chosen = [name for name in _ALPACA if record.first_of([name])]
    else:
        # A table's only column could lack a header, and its first row would be lost.
        chosen = [path for path in ranks if ranks[path] == min(ranks.values())] or strings * (kind != "table")
        values = record.values.values() if isinstance(record.values, dict) else [record.values]
        if not ranks and any(map(_are_ids, values)):
            raise record.bad("it looks like token ids. Give the text that they were made from, or name a --text-field.")
        if len(chosen) != 1:
            raise record.bad(f"which field holds the text is not plain. Name it with --text-field: {strings!s:.300}.")
    options.say(
        f"Reading {record.file} and any like it as {kind}, from {record.describe(chosen)}.", about=f"{kind} {chosen}"
    )
    return chosen
