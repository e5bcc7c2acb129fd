"""Where a new run gets its chat template, if its model brings none or its data has another."""

from collections.abc import Collection
from dataclasses import replace

from maskwork.config import Settings
from maskwork.config.families import load_family
from maskwork.data_pipeline.chat_template import ChatTemplate, TemplateRefusal
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.tokenizer.loading import tokenizer_folder
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.errors import UserError


def with_chat_template_of_data(
    tokenizer: ModelTokenizer, config: Settings, prepared: Collection[Corpus]
) -> ModelTokenizer:
    """The tokenizer with the template of `data.tokenizer`, or else of the first corpus with chats.

    The run keeps it, so that validation, `generate` and exports write chats as training read them.
    """
    for corpus in prepared:
        manifest = corpus.manifest
        if (
            manifest.chats or manifest.keeps_special_tokens
        ) and manifest.vocab_size > tokenizer.backend.get_vocab_size():
            raise UserError(
                f"{corpus.name} holds special tokens, and its tokenizer has some that the model lacks. To add them, "
                f"give data.tokenizer={corpus.name}."
            )
    folder = tokenizer_folder(config.data.tokenizer) if config.data.tokenizer else None
    offered = [ModelTokenizer.load(folder).conventions] if folder else []
    offered += [corpus.read_conventions() for corpus in prepared]
    other = next((each for each in offered if each and each.tokenizer_config.get("chat_template")), None)
    if other and (own := tokenizer.conventions):
        if own.tokenizer_config.get("chat_template") == other.tokenizer_config["chat_template"]:
            return tokenizer
        taken = {key: text for key, text in other.tokenizer_config.items() if key.endswith(("chat_template", "_token"))}
        own = own.model_copy(update={"tokenizer_config": own.tokenizer_config | taken})
        return _stopping_after_replies(replace(tokenizer, conventions=own))
    # Conventions also lay out a model's rows, which they may do only for a decoder.
    is_decoder = load_family(config.model.family).rows.is_bare_decoder
    return _stopping_after_replies(replace(tokenizer, conventions=other)) if other and is_decoder else tokenizer


def _stopping_after_replies(tokenizer: ModelTokenizer) -> ModelTokenizer:
    """With the template's end-of-turn token among those at which an export stops writing."""
    template, own = ChatTemplate.of(tokenizer), tokenizer.conventions
    assert template and own
    try:
        ends = tokenizer.stop_ids or (tokenizer.vocabulary.named.get("eos"),)
        stops = [token for token in dict.fromkeys((*ends, *template.stop_ids)) if token is not None]
    except TemplateRefusal:  # It matters only to a run that reads chats, which is told of it then.
        return tokenizer
    changed = own.model_copy(update={"generation_config": own.generation_config | {"eos_token_id": stops}})
    return replace(tokenizer, conventions=changed)
