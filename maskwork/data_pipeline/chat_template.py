"""Conversations as a model's own template writes them: their tokens, and which of those are replies.

transformers renders the template. Special tokens that a message spells are disguised while it does, so those that are
left are the template's own. Only these are then renamed to aliases that the tokenizer knows.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

from maskwork.batch import Integers
from maskwork.data_pipeline.special_tokens import OrdinaryIds, any_of, special_spellings
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.errors import UserError

Message = Mapping[str, Any]
"""As transformers takes it. A reply whose `weight` is 0 is not learned."""
Spans = list[tuple[int, int]]

# Templates that write today's date get this one in a corpus, whose shards must not depend on the day.
_CORPUS_DATE = datetime(2024, 7, 26)
_DATE_FIELDS = "".join(f"|replace('%{code}', '{_CORPUS_DATE:%{code}}')" for code in (*"aAbBdeFHIjmMpSyY", "-d", "-m"))
_FIXED_DATE = f"{{% macro strftime_now(format) %}}{{{{ format{_DATE_FIELDS} }}}}{{% endmacro %}}"
_GENERATION_MARK = re.compile(r"{%[-+]?\s*generation\s*[-+]?%}")

# No message can hold these, as they differ in each process. They never reach the ids.
_NONCE = secrets.token_hex(6)
_DISGUISED = re.compile(f"{_NONCE}m([0-9a-f]+)m")
_ANY_REPLY = {"role": "assistant", "content": f"{_NONCE}r"}
_QUESTION = {"role": "user", "content": "Why?"}


class TemplateRefusal(UserError):
    """A conversation that the template cannot write, or in which its replies cannot be found."""


class Rendered(NamedTuple):
    """A conversation as text that only `ChatTemplate.encode` and `readable` can read."""

    text: str
    replies: Spans
    """The characters of each reply with its end-of-turn token, without its role's header."""


class ChatTemplate:
    """A tokenizer's Jinja template for conversations."""

    def __init__(self, tokenizer: ModelTokenizer, settings: Mapping[str, Any]) -> None:
        """`settings` are those of tokenizer_config.json."""
        named = settings["chat_template"]
        self._sources: dict[str, str] = named if isinstance(named, dict) else {"default": named}
        self._tokenizer = tokenizer
        self._variables = {key: text for key, text in settings.items() if key.endswith("_token")}

    @classmethod
    def of(cls, tokenizer: ModelTokenizer) -> "ChatTemplate | None":
        settings = tokenizer.conventions.tokenizer_config if tokenizer.conventions else {}
        return cls(tokenizer, settings) if settings.get("chat_template") else None

    @property
    def description(self) -> str:
        """All that decides what it writes."""
        return json.dumps([self._sources, self._variables], sort_keys=True)

    @property
    def writes_tool_calls(self) -> bool:
        return any("tool_calls" in source for source in self._sources.values())

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The token that ends a reply, if the template has one. It need not be the tokenizer's end token."""
        return tuple(self._marker_ids[marker] for marker in self._markers.findall(self._around_reply[1]))

    def prompt(self, messages: Sequence[Message]) -> Integers:
        """The ids after which the model writes its next reply. The date is today's."""
        text = self._write(self._disguised(list(messages)), asks=True, is_today=True)[0]
        return self.encode([Rendered(self._aliased(text), [])])[0][0]

    def render(self, messages: Sequence[Message], tools: Sequence[Any] | None = None) -> Rendered:
        """A whole conversation, to train on."""
        messages, tools = self._disguised([list(messages), tools])
        text, marked = self._write(messages, tools)
        replies = [message for message in messages if message["role"] == "assistant"]
        spans = marked or self._between_frames(text, messages, tools) or self._after_prompts(text, messages, tools)
        if len(spans) == len(replies):
            spans = [span for span, reply in zip(spans, replies, strict=True) if reply.get("weight") != 0]
        edges = list(accumulate(chain.from_iterable(self._with_its_end(text, *span) for span in spans), max))
        parts = [self._aliased(text[start:stop]) for start, stop in pairwise((0, *edges, len(text)))]
        edges = list(accumulate(map(len, parts[:-1])))
        return Rendered("".join(parts), list(zip(edges[::2], edges[1::2], strict=True)))

    def encode(self, chats: Sequence[Rendered]) -> list[tuple[Integers, NDArray[np.bool_]]]:
        """Each one's ids, and whether each token is part of a reply. Nothing is added to what the template wrote."""
        tokenizer, true_ids, ordinary = self._encoder
        encoded = []
        encodings = tokenizer.encode_batch([chat.text for chat in chats], add_special_tokens=False)
        for chat, encoding in zip(chats, encodings, strict=True):
            ids, (starts, stops) = np.array(encoding.ids, np.int64), np.array(encoding.offsets).reshape(-1, 2).T
            firsts, ends = np.array(chat.replies).reshape(-1, 2).T
            is_reply = firsts.searchsorted(stops, "left") > ends.searchsorted(starts, "right")
            spelled, times = ordinary(ids) or (ids, 1)
            encoded.append((true_ids[spelled], is_reply.repeat(times)))
        return encoded

    def readable(self, text: str) -> str:
        """A rendered text with the template's tokens spelled out. Unlike their aliases, that is so in every process."""
        return re.sub(f"<{_NONCE}:(\\d+)>", lambda alias: self._marker_tokens[int(alias[1])].content, text)

    def _write(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None = None,
        asks: bool = False,
        is_today: bool = False,
    ) -> tuple[str, Spans]:
        """The text, and what `{% generation %}` marks in it. With `asks`, the header of the next reply follows."""
        from transformers.utils.chat_template_utils import render_jinja_template  # Late, because it imports torch.

        source = self._sources.get("tool_use" if tools and "tool_use" in self._sources else "default")
        if source is None:
            raise UserError(f"The tokenizer has the chat templates {list(self._sources)}, and none named 'default'.")
        render: Any = render_jinja_template
        try:
            texts, marked = render(
                [messages],
                tools,
                chat_template=source if is_today or "strftime_now" not in source else _FIXED_DATE + source,
                return_assistant_tokens_mask=bool(_GENERATION_MARK.search(source)),
                add_generation_prompt=asks,
                **self._variables,
            )
        except Exception as error:  # A template may raise anything.
            raise TemplateRefusal(f"The tokenizer's chat template refuses the conversation: {error}") from error
        return texts[0], marked[0] if marked else []

    # Finding the replies

    @cached_property
    def _around_reply(self) -> tuple[str, str]:
        """What the model itself writes before a reply, such as an empty thought, and after it, to the turn's end."""
        before, _, after = self._write([_QUESTION, _ANY_REPLY])[0].partition(_ANY_REPLY["content"])
        prompt, end = self._write([_QUESTION], asks=True)[0], self._markers.search(after)
        opening = before[len(prompt) :] if before.startswith(prompt) else ""
        # Where a template cannot ask for a reply, that text is the role's header.
        is_written = opening.isspace() or prompt != self._write([_QUESTION])[0]
        return opening if is_written else "", after[: end.end()] if end else after

    def _between_frames(self, text: str, messages: Sequence[Message], tools: Sequence[Any] | None) -> Spans:
        """The replies, as what is left of the text when all that stays the same for any replies is taken away.

        This holds for a template that rewrites earlier turns too. There are none if that text depends on the replies.
        """
        blanked = [_ANY_REPLY if message["role"] == "assistant" else message for message in messages]
        try:
            *frames, last = self._write(blanked, tools)[0].split(_ANY_REPLY["content"])
        except TemplateRefusal:
            return []
        frames, edges = [frame.removesuffix(self._around_reply[0]) for frame in frames], [0]
        for frame in frames:
            start = text.find(frame, edges[-1])
            edges += [start, start + len(frame)]
        edges.append(len(text) - len(last))
        is_found = edges[1] == 0 and text.endswith(last) and edges == sorted(edges)
        return list(zip(edges[2::2], edges[3::2], strict=True)) if is_found else []

    def _after_prompts(self, text: str, messages: Sequence[Message], tools: Sequence[Any] | None) -> Spans:
        """The replies, as what each adds to the conversation so far. That must be how the whole text begins."""
        spans = []
        for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
            prompt = self._write(messages[:index], tools, asks=True)[0]
            so_far = self._write(messages[: index + 1], tools)[0].rstrip()
            if not text.startswith(so_far):  # A template may close the last turn with a token of its own.
                so_far = so_far[: max((each.start() for each in self._markers.finditer(so_far)), default=None)].rstrip()
            if not (text.startswith(so_far) and so_far.startswith(prompt)):
                raise TemplateRefusal(
                    f"The chat template rewrites message {index + 1} so that its reply cannot be found. Give the "
                    "tokenizer a template with {% generation %} marks."
                )
            spans.append((len(prompt), len(so_far)))
        return spans

    def _with_its_end(self, text: str, start: int, stop: int) -> tuple[int, int]:
        """A reply's span up to its end-of-turn token, without which a model never learns to stop."""
        closing, reply = self._around_reply[1], text[start:stop].rstrip()
        if any(marker.end() == len(reply) for marker in self._markers.finditer(reply)):
            return start, stop
        marker = self._markers.search(text, stop)
        if text.startswith(closing, stop) and closing:
            return start, stop + len(closing)
        return start, marker.end() if marker and not text[stop : marker.start()].strip() else stop

    # Keeping a message's text apart from the template's tokens

    @cached_property
    def _marker_tokens(self) -> dict[int, AddedToken]:
        """The special tokens, and any other added token that the template puts between turns."""
        backend, turns = self._tokenizer.backend, self._write([_QUESTION, _ANY_REPLY, _QUESTION])[0]
        between = {token.content for token in backend.get_added_tokens_decoder().values() if token.content in turns}
        spellings = {*special_spellings(backend), *(text for text in between if re.fullmatch(r"[<\[].+[>\]]", text))}
        return {i: token for i, token in backend.get_added_tokens_decoder().items() if token.content in spellings}

    @cached_property
    def _marker_ids(self) -> dict[str, int]:
        return {token.content: index for index, token in self._marker_tokens.items()}

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        return any_of(self._marker_ids)

    def _disguised(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._markers.sub(lambda marker: f"{_NONCE}m{marker[0].encode().hex()}m", value)
        if isinstance(value, Mapping):
            return {self._disguised(key): self._disguised(item) for key, item in value.items()}
        return list(map(self._disguised, value)) if isinstance(value, list | tuple) else value

    def _aliased(self, text: str) -> str:
        """With the template's tokens under their aliases, and the messages' text as it was."""
        text = self._markers.sub(lambda marker: _alias(self._marker_ids[marker[0]]), text)
        return _DISGUISED.sub(lambda spelled: bytes.fromhex(spelled[1]).decode(), text)

    @cached_property
    def _encoder(self) -> tuple[Tokenizer, Integers, OrdinaryIds]:
        """A tokenizer that knows markers only by their aliases, and the true id for each of its own."""
        settings = json.loads(self._tokenizer.backend.to_str())
        for token in settings["added_tokens"]:
            token["special"] |= token["id"] in self._marker_tokens
        tokenizer: Tokenizer = Tokenizer.from_str(json.dumps(settings))
        tokenizer.encode_special_tokens = True
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        tokenizer.add_tokens(
            [
                AddedToken(_alias(index), **{flag: getattr(token, flag) for flag in flags})
                for index, token in self._marker_tokens.items()
            ]
        )
        true_ids = np.arange(self._tokenizer.vocabulary.size + len(self._marker_tokens))
        for index in self._marker_tokens:
            true_ids[tokenizer.token_to_id(_alias(index))] = index
        return tokenizer, true_ids, OrdinaryIds(tokenizer, self._tokenizer.vocabulary)


def _alias(token: int) -> str:
    return f"<{_NONCE}:{token}>"
