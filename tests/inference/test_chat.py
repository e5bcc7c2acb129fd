import json

import pytest
import torch
import transformers

import maskwork
from tests.checkpoint.published import make_tokenizer, publish

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn|>{{ message.role }}\n{{ message.content }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
QUESTIONS = ["Why?", "What is a ship for?", "A", "Name a river, and then another."]
SYSTEM = {"role": "system", "content": "Be brief."}
TURNS = [{"role": role, "content": "Why not?"} for role in ("user", "assistant", "user")]


def asked(question):
    return [{"role": "user", "content": question}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It often ends its turn, which is not its end token. Its tokenizer and its template both add a start token."""
    tokenizer = make_tokenizer("Llama", add_bos_token=True, chat_template=TEMPLATE)
    tokenizer.add_tokens(["<|turn|>", "<|done|>"], special_tokens=True)
    folder = publish(tmp_path_factory.mktemp("chat"), "Llama", "ForCausalLM", tokenizer, max_position_embeddings=256)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        loaded.lm_head.weight[tokenizer.convert_tokens_to_ids("<|done|>")] *= 3
    loaded.save_pretrained(folder)
    return folder


def replies_of_transformers(folder, chats, end, **options):
    """Each one's text, and whether it ended its turn."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    stops, replies = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(end)], []
    for chat in chats:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, eos_token_id=stops, **options)[0, inputs["input_ids"].shape[1] :]
        replies.append((tokenizer.decode(ids, skip_special_tokens=True), int(ids[-1]) == stops[1]))
    return zip(*replies, strict=True)


@pytest.mark.parametrize("beams", [1, 2])
def test_replies_are_those_of_transformers_and_stop_at_the_end_of_the_turn(beams, model):
    chats = [*map(asked, QUESTIONS), TURNS]
    expected, ended = replies_of_transformers(model, chats, "<|done|>", max_new_tokens=16, num_beams=beams)
    ours = maskwork.load(model)
    assert any(ended) and any(expected)
    assert ours.generate([*QUESTIONS, TURNS], max_new_tokens=16, beams=beams) == list(expected)
    assert ours.generate(TURNS, max_new_tokens=16, beams=beams) == [expected[-1]]


def test_the_command_reads_messages_and_conversations(model, tmp_path, cli):
    (tmp_path / "in.txt").write_text(f"Why?\n[1, 2]\n{json.dumps({'messages': TURNS})}\n{json.dumps(TURNS)}\n")
    chats = [[SYSTEM, *chat] for chat in (asked("Why?"), asked("[1, 2]"), TURNS, TURNS)]
    expected, _ = replies_of_transformers(model, chats, "<|done|>", max_new_tokens=8)
    options = ("--input", tmp_path / "in.txt", "--system", SYSTEM["content"], "--max-new-tokens", 8, "--json")
    assert json.loads(cli("generate", model, *options).out)["outputs"] == list(expected)


def test_what_cannot_be_replied_to_is_refused(model, tmp_path):
    for texts, message in (([TURNS[:2]], "nothing to reply to"), ([["Why?"]], "not a list of messages")):
        with pytest.raises(maskwork.UserError, match=message):
            maskwork.load(model).generate(texts)
    with pytest.raises(maskwork.UserError, match="has no chat template"):
        maskwork.load(publish(tmp_path / "a", "GPT2", "LMHeadModel")).generate("Why?", chat=True, max_new_tokens=2)
    short = publish(tmp_path / "b", "GPT2", "LMHeadModel", make_tokenizer("GPT2", chat_template=TEMPLATE))
    with pytest.raises(maskwork.UserError, match="tokens in the chat template"):
        maskwork.load(short).generate("Why? " * 300, chat=True, max_new_tokens=2)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_smollm2_instruct_replies_as_in_transformers(hub):
    name, questions = hub("HuggingFaceTB/SmolLM2-135M-Instruct"), ["What is the capital of France?", "Say hello."]
    expected, ended = replies_of_transformers(name, map(asked, questions), "<|im_end|>", max_new_tokens=24)
    assert any(ended) and maskwork.load(name).generate(questions, chat=True, max_new_tokens=24) == list(expected)
