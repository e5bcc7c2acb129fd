"""Conversations: lists of messages, with OpenAI's `role` and `content` or with ShareGPT's `from` and `value`."""

import json
import logging
import unicodedata
from contextlib import suppress
from typing import Any

from maskwork.data_pipeline.readers.record import UNDECODED, Piece, ReadOptions, Record, as_list, is_null
from maskwork.errors import UserError

_KEYS = {"role": "content", "from": "value"}
"""The key of a message's speaker, and that of its text."""
_SPEAKERS = ("system", "user", "assistant", "human", "gpt")
"""A conversation has one of these. A list of job advertisements, with a role and a content each, has none."""
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
"""The roles that templates know, by all their names."""
_WEIGHTS = ("weight", "loss_weight", "train")
"""With any of these at 0 or false, a reply is not learned: as in OpenAI's, LLaMA-Factory's and axolotl's files."""


def is_chat(value: object) -> bool:
    messages = (item for item in value if isinstance(item, dict)) if isinstance(value, list) else ()
    return any(_plain(each.get(who)) in _SPEAKERS and _KEYS[who] in each for each in messages for who in _KEYS)


def _plain(role: object) -> str:
    """A speaker's name, without the differences that people do not mean."""
    return unicodedata.normalize("NFKC", str(role)).lower().strip(" \t.:")


def chat_fields(record: Record) -> list[str]:
    """The paths at which the record holds a conversation."""
    paths = (path.rpartition(".") for path in record.fields())
    parents = dict.fromkeys(parent for parent, _, key in paths if parent and key in _KEYS)
    return [path for path in parents if record.first_of([path]) and any(map(is_chat, record.all(path)))]


def conversation(messages: list[Any], record: Record, path: str, options: ReadOptions) -> str | Piece:
    """In the chat template; or without one as a transcript, each message after its speaker and a colon."""
    read = [_message(message, record, path, options) for message in messages]
    template = options.chat_template
    if any("tool_calls" in each for each in read) and not (template and template.writes_tool_calls):
        _say_left_out(record, path, options)
        read = [each | {"weight": 0} if "tool_calls" in each and not each["content"] else each for each in read]
    if not template:
        return "\n\n".join(f"{each['role']}: {each['content']}" for each in read if each["content"])
    read = list(map(_for_template, read))
    if unknown := [each["role"] for each in read if each["role"] not in _ROLES]:
        problem = f"{record.place}: the role {unknown[0]!r:.80} is unknown, so its messages are not learned as replies."
        options.say(problem, logging.WARNING, about="unknown role")
    beside = record.values if isinstance(record.values, dict) else {}
    if isinstance(system := beside.get("system"), str) and system and read[0]["role"] != "system":
        read.insert(0, {"role": "system", "content": record.as_text(system, "system")})
    if not any(each["role"] == "assistant" and each.get("weight") != 0 for each in read):
        options.say(f"{record.place}: leaving out any conversation without a reply.", logging.WARNING, about="no reply")
        return ""
    tools = [_parsed(tool) for tool in as_list(_parsed(beside.get("tools")) or [])]
    try:
        text, replies = template.render(read, tools or None)
    except UserError as error:
        raise record.bad(f"{str(error).rstrip('.')}. To read it as plain text, give --no-chat-template.") from None
    if not text.isascii() and UNDECODED.search(text):
        raise record.bad("it holds bytes or escapes that are not valid in the file's encoding.")
    return Piece(text, True, replies=replies)


def _message(message: Any, record: Record, path: str, options: ReadOptions) -> dict[str, Any]:
    """With its speaker in `role` and all its text in `content`. Its other keys are kept, unless they are null."""
    who = next((key for key in _KEYS if isinstance(message, dict) and message.get(key)), None)
    if who is None:
        raise record.bad(f"a message in '{path}' has no `role` or `from`.")
    read = {key: value for key, value in message.items() if not is_null(value) and value != []}
    texts, field = [], f"{path}.{_KEYS[who]}"
    if not read.keys() & {_KEYS[who], "tool_calls", "function_call"}:
        if options.chat_template:
            raise record.bad(f"a message in '{path}' has no `{_KEYS[who]}`.")
        options.say(f"{record.place}: leaving out any message without `{_KEYS[who]}`.", logging.WARNING, about=field)
    # Its content may be a list of parts, such as {"type": "text", "text": ...} and an image.
    for part in as_list(read.pop(_KEYS[who], [])):
        kind = str(part.get("type") or "") if isinstance(part, dict) else "text"
        if kind == "tool_call":
            read["tool_calls"] = [*as_list(read.get("tool_calls", [])), part.get("value") or part]
        elif kind in ("reasoning", "thinking") and options.chat_template:
            read["reasoning_content"] = record.as_text(_text_of(part), field)
        elif kind.endswith("text") or not is_null(part.get("text")):
            texts.append(record.as_text(_text_of(part), field))
        else:
            _say_left_out(record, path, options)
    read["role"] = record.as_text(read.pop(who), f"{path}.{who}")
    return read | {"content": "\n".join(texts)}


def _text_of(part: Any) -> Any:
    """Under `text` or `value`, or else under the part's only other key that holds a string."""
    if not isinstance(part, dict):
        return part
    usual = [part[key] for key in ("text", "value") if not is_null(part.get(key))][:1]
    found = usual or [value for key, value in part.items() if key != "type" and isinstance(value, str)]
    return _text_of(found[0]) if len(found) == 1 else part


def _for_template(message: dict[str, Any]) -> dict[str, Any]:
    """With the names of roles, and the form of tool calls, that transformers documents."""
    role = _plain(message["role"])
    written = message | {"role": _ROLES.get(role, message["role"])}
    if role == "function_call":  # ShareGPT's
        written |= {"content": "", "tool_calls": message["content"]}
    elif "function_call" in message:  # OpenAI's older form
        written["tool_calls"] = written.pop("function_call")
    if "tool_calls" in written:
        written["tool_calls"] = [_tool_call(_parsed(call)) for call in as_list(_parsed(written["tool_calls"]))]
    return written | {"weight": 0} if any(message.get(key) == 0 for key in _WEIGHTS) else written


def _tool_call(call: Any) -> Any:
    if not isinstance(call, dict) or not isinstance(function := call.get("function", call), dict):
        return call
    function = function | {"arguments": _parsed(function.get("arguments", {}))}
    return (call if "function" in call else {"type": "function"}) | {"function": function}


def _parsed(value: Any) -> Any:
    """Tools and their arguments are often stored as JSON within a string."""
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


def _say_left_out(record: Record, path: str, options: ReadOptions) -> None:
    problem = f"{record.place}: '{path}' holds more than text, such as tool calls or images. Only text is read."
    options.say(problem, logging.WARNING, about="more than text")
