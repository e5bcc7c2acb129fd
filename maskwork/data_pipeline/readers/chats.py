"""Conversations: lists of messages, with OpenAI's `role` and `content` or with ShareGPT's `from` and `value`."""

import logging
from typing import Any

from maskwork.data_pipeline.readers.record import ReadOptions, Record, as_list, is_null

_KEYS = {"role": "content", "from": "value"}
"""The key of a message's speaker, and that of its text."""
_SPEAKERS = ("system", "user", "assistant", "human", "gpt")
"""A conversation has one of these. A list of job advertisements, with a role and a content each, has none."""


def is_chat(value: object) -> bool:
    messages = (item for item in value if isinstance(item, dict)) if isinstance(value, list) else ()
    return any(str(each.get(who)).lower() in _SPEAKERS and _KEYS[who] in each for each in messages for who in _KEYS)


def chat_fields(record: Record) -> list[str]:
    """The paths at which the record holds a conversation."""
    paths = (path.rpartition(".") for path in record.fields())
    parents = dict.fromkeys(parent for parent, _, key in paths if parent and key in _KEYS)
    return [path for path in parents if record.first_of([path]) and any(map(is_chat, record.all(path)))]


def transcript(messages: list[Any], record: Record, path: str, options: ReadOptions) -> str:
    """A conversation as text: each message after its speaker and a colon, with blank lines between them."""
    turns = []
    for message in messages:
        who = next((key for key in _KEYS if isinstance(message, dict) and message.get(key)), None)
        if who is None:
            raise record.bad(f"a message in '{path}' has no `role` or `from`.")
        # A message's content may be a list of parts, such as {"type": "text", "text": ...} and an image.
        parts = [part.get("text") if isinstance(part, dict) else part for part in as_list(message.get(_KEYS[who]))]
        if any(map(is_null, parts)) or message.get("tool_calls"):
            problem = f"{record.place}: '{path}' holds more than text, such as tool calls or images. Only text is read."
            options.say(problem, logging.WARNING, about="more than text")
        if text := "\n".join(record.as_text(part, f"{path}.{_KEYS[who]}") for part in parts if not is_null(part)):
            turns.append(f"{record.as_text(message[who], f'{path}.{who}')}: {text}")
    return "\n\n".join(turns)
