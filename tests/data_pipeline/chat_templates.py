"""A small chat model's tokenizer, with templates of the kinds that published models have."""

import functools

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.corpus import documents

_ASK = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
_CALLS = (
    "{% for call in m.tool_calls or [] %}[{{ call.function.name }} {{ call.function.arguments|tojson }}]{% endfor %}"
)
_TOOLS = "{% if tools %}<|start|>tools\n{{ tools|tojson }}<|end|>\n{% endif %}"


def _turns(reply):
    other = "{% else %}{{ m.content }}<|end|>{% endif %}{{ '\n' }}{% endfor %}"
    return "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}" + reply + other


TEMPLATES = {
    "plain": _TOOLS + _turns("{{ m.content }}" + _CALLS + "<|end|>") + _ASK,
    "marked": _turns("{% generation %}{{ m.content }}<|end|>{% endgeneration %}") + _ASK,
    "marked without the end": _turns("{% generation %}{{ m.content }}{% endgeneration %}<|end|>") + _ASK,
    "no generation prompt": _turns("{{ m.content }}<|end|>"),
    "dated": "{{ bos_token }}{{ strftime_now('%d %b %Y') }}\n" + _turns("{{ m.content|trim }}<|end|>") + _ASK,
    "closed": _turns("{{ m.content }}<|end|>") + _ASK + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
    # As Qwen3's: only the last reply keeps its thought, and it always has one.
    "rewriting": _turns(
        "{% set parts = m.content.split('</think>') %}{% if loop.last %}"
        "<think>{{ parts[0].replace('<think>', '') if parts[1:] else '' }}</think>{% endif %}{{ parts[-1] }}<|end|>"
    )
    + _ASK,
    # As Llama 3.1's: a tool call ends with another token.
    "two ends": _turns("{{ m.content }}" + _CALLS + "{{ '<|wait|>' if m.tool_calls else '<|end|>' }}") + _ASK,
    # As Llama 2's: a reply has no header.
    "brackets": "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content }} {{ eos_token }}"
    "{% else %}{{ raise_exception('Only users and assistants speak') }}{% endif %}{% endfor %}",
}


@functools.cache
def _backend(kind):
    quiet = {
        "vocab_size": 400,
        "show_progress": False,
        "special_tokens": ["<unk>", "<s>", "</s>", "<|start|>", "<|end|>", "<|wait|>"],
    }
    alphabet = [chr(code) for code in (10, *range(33, 127))]
    if kind == "bytes":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **quiet)
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        tokenizer.normalizer, tokenizer.decoder = normalizers.NFKC(), decoders.Metaspace(prepend_scheme="first")
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, **quiet)
    tokenizer.train_from_iterator(documents()[:5], trainer)
    tokenizer.add_tokens([AddedToken("<think>"), AddedToken("</think>")])
    return tokenizer


def chat_tokenizer(template="plain", kind="bytes"):
    """As transformers has it."""
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=_backend(kind), chat_template=TEMPLATES[template], **roles)


def chat(*texts):
    """The user speaks first, and they take turns."""
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
