"""Which special token plays which role, such as the end of a document or padding.

transformers keeps the roles in a file beside the tokenizer. Here they are kept inside it, in its post-processor's table
of named special tokens, so that they go wherever it goes: into a corpus, a run folder or another rank.
"""

import json
from collections.abc import Mapping

from tokenizers import Tokenizer, processors

# For a tokenizer that does not declare a role: the usual spellings of its token, in order of preference.
_SPELLINGS = {
    "pad": ("<pad>", "[PAD]"),
    "eos": ("</s>", "<|endoftext|>", "<eos>", "<|end_of_text|>", "[EOS]"),
    "bos": (),
    "cls": ("<cls>", "[CLS]"),
    "sep": ("<sep>", "[SEP]"),
    "mask": ("<mask>", "[MASK]"),
    "unk": ("<unk>", "[UNK]"),
}
ROLES = tuple(_SPELLINGS)


def declare_roles(tokenizer: Tokenizer, roles: Mapping[str, int]) -> None:
    """Give the tokenizer a post-processor that records these ids by role, and adds nothing to a text."""
    table = [{"id": f"{role}_token", "ids": [i], "tokens": [tokenizer.id_to_token(i)]} for role, i in roles.items()]
    tokenizer.post_processor = processors.TemplateProcessing("$A", "$A $B", table) if table else None


def declared_roles(tokenizer: Tokenizer) -> dict[str, int]:
    """What `declare_roles` recorded."""
    processor = tokenizer.post_processor
    table = json.loads(processor.__getstate__()).get("special_tokens", {}) if processor else {}
    return {role: table[f"{role}_token"]["ids"][0] for role in ROLES if f"{role}_token" in table}


def roles_of(tokenizer: Tokenizer) -> dict[str, int]:
    """The id for each role that the tokenizer declares, or for which it has a token of the usual spelling."""
    declared = declared_roles(tokenizer)
    # Where roles are declared, so are special tokens, and an ordinary "<pad>" is only text.
    known = {token.content: i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    find = known.get if declared else tokenizer.token_to_id
    spelled = {role: i for role in ROLES for name in reversed(_SPELLINGS[role]) if (i := find(name)) is not None}
    return spelled | declared
