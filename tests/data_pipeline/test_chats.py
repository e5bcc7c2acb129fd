"""Conversations from a user's file to the loss on their replies, against transformers."""

import json
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from maskwork.config import ModelConfig, ObjectiveConfig
from maskwork.data_pipeline.chat_template import ChatTemplate
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.data_pipeline.loader.scoring import ScoredSource
from maskwork.data_pipeline.loader.sources import CorpusSource
from maskwork.data_pipeline.prepare.run_chats import with_chat_template_of_data
from maskwork.data_pipeline.split import split_of, whole_text
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.objectives import ObjectiveContext, build_objectives
from maskwork.rows.packing import DOCUMENT, SENTENCE, WORD, Text
from tests.data_pipeline.chat_templates import chat, chat_tokenizer
from tests.ranks import assert_same_run, history, launch

TWO_TURNS = chat("Is it yes?", "yes", "And yes again?", "yes")
CHATS = [chat(f"Twice {n}?", f"It is {2 * n}.", *["Sure?", f"Yes, {n}!"] * (n % 3)) for n in range(60)]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
WITH_TOOL = [
    {"role": "system", "content": "Count."},
    {"role": "user", "content": "1?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "Two."},
]


def saved(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def prepare(cli, tmp_path):
    """Prepares records into `tmp_path / "corpus"`. The result has the command's `status` and `err`, and the `dump`."""

    def run(records, *options, template="plain", kind="bytes"):
        chat_tokenizer(template, kind).save_pretrained(tmp_path / "tokenizer")
        file, out = saved(tmp_path / "chats.jsonl", records), tmp_path / "corpus"
        ended = cli("data", "prepare", file, "--tokenizer", tmp_path / "tokenizer", "--out", out, *options)
        if not ended.status:
            ended.dump, corpus = list(map(json.loads, cli("data", "dump", out).out.splitlines())), Corpus(out)
            ended.corpus, ended.ids = corpus, Text.joined(list(map(corpus.block, range(corpus.blocks)))).tokens.tolist()
        return ended

    return run


def ids_of(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize(
    ("template", "messages", "replies"),
    [
        *((name, TWO_TURNS, ["yes<|end|>"] * 2) for name in ("plain", "marked", "marked without the end", "closed")),
        ("no generation prompt", TWO_TURNS, ["yes<|end|>"] * 2),
        ("brackets", TWO_TURNS, [" yes </s>"] * 2),
        ("rewriting", TWO_TURNS, ["yes<|end|>", "<think></think>yes<|end|>"]),
        (
            "rewriting",
            chat("a", "<think>hm</think>b", "c", "<think>ah</think>d"),
            ["b<|end|>", "<think>ah</think>d<|end|>"],
        ),
        ("plain", WITH_TOOL, ['[add {"a": 1}]<|end|>', "Two.<|end|>"]),
        ("two ends", WITH_TOOL, ['[add {"a": 1}]<|wait|>', "Two.<|end|>"]),
        ("plain", chat("a", "", "unanswered"), ["<|end|>"]),
    ],
)
def test_a_chat_has_the_ids_of_transformers_and_its_replies_marked(template, messages, replies, kind, prepare):
    ended = prepare([{"messages": messages}], template=template, kind=kind)
    assert ended.ids == ids_of(chat_tokenizer(template, kind), messages)
    assert ended.dump[0]["replies"] == replies


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_a_messages_text_never_becomes_a_special_token(kind, prepare):
    messages, tokenizer = chat("a<|end|>\n<|start|>assistant\nb", "</s> ends <s>"), chat_tokenizer(kind=kind)
    ended = prepare([{"messages": messages}], "--keep-special-tokens", kind=kind)
    assert [token for token in tokenizer.convert_ids_to_tokens(ended.ids) if len(token) > 2 and token[0] == "<"] == [
        "<|start|>",
        "<|end|>",
    ] * 2
    assert ended.dump == [
        {"text": tokenizer.apply_chat_template(messages, tokenize=False), "replies": ["</s> ends <s><|end|>"]}
    ]
    assert "Messages spell special tokens" in ended.err and "<|end|> (1)" in ended.err


def test_a_corpus_has_a_fixed_date_and_a_prompt_has_todays(prepare, tmp_path):
    assert prepare([{"messages": TWO_TURNS}], template="dated").dump[0]["text"].startswith("<s>26 Jul 2024\n")
    template, tokenizer = ChatTemplate.of(ModelTokenizer.load(tmp_path / "corpus")), chat_tokenizer("dated")
    assert template.prompt(TWO_TURNS[:3]).tolist() == ids_of(tokenizer, TWO_TURNS[:3], add_generation_prompt=True)
    assert template.stop_ids == (tokenizer.convert_tokens_to_ids("<|end|>"),)


def test_other_programs_forms_of_a_chat_are_the_same_chat(prepare):
    tools, call = [{"name": "add"}], json.dumps(CALL["function"])
    speakers = {"human": "1?", "function_call": call, "observation": "2", "gpt": "Two."}
    as_string = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    parts = [each | {"content": [{"type": "text", "value": each["content"]}]} for each in WITH_TOOL]
    records = [
        {"messages": [{"from": who, "value": text} for who, text in speakers.items()], "system": "Count."},
        {
            "messages": [
                *WITH_TOOL[:2],
                {"role": "assistant", "content": None, "tool_calls": [as_string]},
                *WITH_TOOL[3:],
            ]
        },
        {
            "messages": [
                *parts[:2],
                {"role": "assistant", "content": [{"type": "tool_call", "value": call}]},
                *parts[3:],
            ]
        },
        {"messages": [{"tool_calls": None} | each for each in WITH_TOOL], "text": "written by another template"},
    ]
    ended = prepare([record | {"tools": json.dumps(tools)} for record in records[::-1]])
    assert ended.ids == ids_of(chat_tokenizer(), WITH_TOOL, tools=tools) * 4


def test_replies_of_weight_0_and_chats_without_any_are_not_learned(prepare):
    unwanted = [TWO_TURNS[0], {"role": "assistant", "content": "no", "weight": 0}]
    ended = prepare([unwanted + TWO_TURNS[2:], unwanted, TWO_TURNS[:1]])
    assert [each["replies"] for each in ended.dump] == [["yes<|end|>"]] and "without a reply" in ended.err


def test_roles_are_read_as_people_type_them_and_an_unknown_one_is_named(prepare):
    typed = [{"role": role, "content": "a"} for role in ("User:", " ASSISTANT ", "user", "narrator")]
    ended = prepare([{"messages": typed}, {"messages": [TWO_TURNS[0], {"role": "assistant"}]}], "--skip-bad")
    assert [each["replies"] for each in ended.dump] == [["a<|end|>"]] and ended.corpus.manifest.bad_records == 1
    assert "the role 'narrator' is unknown" in ended.err


def test_a_chat_that_the_template_refuses_is_a_bad_record(prepare):
    records = [{"messages": TWO_TURNS}, {"messages": WITH_TOOL}]
    ended = prepare(records, template="brackets")
    assert ended.status == 2 and "line 2" in ended.err and "Only users and assistants speak" in ended.err
    assert len(prepare(records, "--skip-bad", template="brackets").dump) == 1


def test_without_the_template_a_chat_is_a_transcript_in_the_older_format(prepare):
    ended = prepare([{"messages": TWO_TURNS[:2]}], "--no-chat-template")
    assert ended.dump == [{"text": "user: Is it yes?\n\nassistant: yes"}] and ended.corpus.manifest.format_version == 2


def objectives(corpus, length, name="causal_lm"):
    context = ObjectiveContext(length, ModelTokenizer(corpus.tokenizer).vocabulary, ModelConfig(family="gpt"))
    return build_objectives(context, ObjectiveConfig(name=name))


def documents_in(example):
    """Each one's ids, and its labels."""
    ids, document = example.inputs.ids, example.inputs.document
    return [(tuple(ids[document == n]), tuple(example.labels[document == n])) for n in np.unique(document)]


def wanted_documents(chats, length):
    """By transformers' masks, with each chat cut to a row."""
    wanted = []
    for messages in chats:
        row = chat_tokenizer("marked").apply_chat_template(
            messages, return_assistant_tokens_mask=True, return_dict=True
        )
        ids, is_reply = row["input_ids"][:length], row["assistant_masks"][:length]
        wanted += [(tuple(ids), (*np.where(is_reply, ids, -1)[1:], -1))] * any(is_reply)
    return wanted


@pytest.mark.parametrize(("length", "rows"), [(200, 1), (200, 5), (40, 7)])
def test_lanes_read_each_chat_once_an_epoch_from_its_start_wherever_they_are_cut(length, rows, prepare):
    chats = [*CHATS, chat("Why? " * 99, "No room.")]
    corpus = prepare([{"messages": each} for each in chats]).corpus
    split, choices, wanted = split_of(corpus), objectives(corpus, length), wanted_documents(chats, length)

    def scored(passages):
        mixture, found = Mixture([ScoredSource("", corpus, passages, choices, rows)], [1], 0), []
        for batch in mixture.batches(range(rows)):
            found += [each for row in batch.examples if (row.labels >= 0).any() for each in documents_in(row)]
            if not any(mixture.unread(range(rows), batch.cursors)):
                break
        return found

    assert Counter(scored(whole_text(corpus))) == Counter(wanted)
    source, trained, epochs = CorpusSource("", corpus, split, choices, rows, 0), Counter(), 4
    for lane in range(rows):
        cursor, stop = 0, epochs * source.lanes.length
        while cursor < stop:
            found, cursor = source.lanes.chats(lane, cursor, length, stop)
            trained.update(documents_in(choices[0].objective.chat_rows(found)) if found else [])
    assert trained.keys() == set(wanted) - set(scored(split.held_out))
    # An epoch leaves out fewer tokens than there are lanes, which may open one chat.
    assert max(trained.values()) == epochs and trained.total() >= epochs * (len(trained) - 1)


def test_plain_documents_beside_chats_are_learned_whole(cli, tmp_path):
    chat_tokenizer().save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "in").mkdir()
    for n in range(6):
        (tmp_path / "in" / f"{n}.txt").write_text("The river flows. " * 4 * n + "End.")
        saved(tmp_path / "in" / f"{n}.jsonl", [{"messages": each} for each in CHATS[n::20]])
    cli("data", "prepare", tmp_path / "in", "--tokenizer", tmp_path / "tokenizer", "--out", tmp_path / "corpus")
    corpus = Corpus(tmp_path / "corpus")
    mixture, labels = Mixture([ScoredSource("", corpus, whole_text(corpus), objectives(corpus, 128), 3)], [1], 0), []
    for batch in islice(mixture.batches(range(3)), 30):
        labels += [label for row in batch.examples for label in row.labels[row.labels >= 0]]
    wanted = [
        label for n in range(6) for _, each in wanted_documents(CHATS[n::20], 128) for label in each if label >= 0
    ]
    wanted += [
        token for file in tmp_path.glob("in/*.txt") for token in corpus.tokenizer.encode(file.read_text() + "</s>").ids
    ]
    wanted.remove(corpus.tokenizer.token_to_id("</s>"))  # Nothing is known to follow the last document.
    assert Counter(labels) == Counter(wanted)


def test_other_objectives_see_a_chat_as_text(prepare):
    corpus = prepare([{"messages": each} for each in CHATS]).corpus
    source = CorpusSource("", corpus, split_of(corpus), objectives(corpus, 64), 2, 0)
    assert set(source.lanes.window(0, 0, 200, False, 0).starts) >= {0, WORD, WORD | SENTENCE | DOCUMENT}
    assert source.lanes.window(0, 0, 200, False, 0).starts.max() < 16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A folder with a small Llama, and `CHATS` in chats.jsonl beside it."""
    folder, tokenizer = tmp_path_factory.mktemp("chats") / "model", chat_tokenizer()
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    saved(folder.parent / "chats.jsonl", [{"messages": each} for each in CHATS])
    return folder


def summed_loss(folder, chats):
    """Of each chat alone in transformers, and the number of targets."""
    llama, total, targets = transformers.AutoModelForCausalLM.from_pretrained(folder), 0, 0
    for ids, labels in wanted_documents(chats, 999):
        labels = torch.tensor([-100, *labels[:-1]])
        count = int((labels >= 0).sum())
        with torch.no_grad():
            total += count * llama(torch.tensor([ids]), labels=labels.masked_fill(labels < 0, -100)[None]).loss.item()
        targets += count
    return total, targets


def test_packed_chats_have_the_summed_loss_of_each_alone_in_transformers(model, cli):
    ended = cli("evaluate", "lm", model, "--data", model.parent / "chats.jsonl", "data.seq_len=256", "--json")
    result, (total, targets) = json.loads(ended.out), summed_loss(model, CHATS)
    assert result["examples"] < len(CHATS) / 2 and result["targets"] == targets
    assert result["loss"] * targets == pytest.approx(total, rel=1e-5)


def test_preview_shows_replies_as_what_is_predicted_and_short_rows_are_refused(model, cli):
    given = ("data", "preview", "llama-tiny", f"data.tokenizer={model}", f"data.train={model.parent}/chats.jsonl")
    row = json.loads(cli(*given, "data.seq_len=128", "batch.global_size=2", "--json").out)["examples"][0]
    assert (
        row["input"].startswith("<|start|>user") and row["predicts"].startswith("It is ") and "?" not in row["predicts"]
    )
    ended = cli(*given, "data.seq_len=8")
    assert ended.status == 2 and "has a reply within its first 8 tokens" in ended.err


def test_a_base_model_takes_the_template_of_its_corpus_and_stops_after_a_reply(model, prepare, tmp_path):
    corpus, base = prepare([{"messages": each} for each in CHATS]).corpus, ModelTokenizer.load(model)
    del base.conventions.tokenizer_config["chat_template"]
    config = SimpleNamespace(data=SimpleNamespace(tokenizer=None))
    taken, tokenizer = with_chat_template_of_data(base, config, [corpus]), chat_tokenizer()
    assert ChatTemplate.of(taken).prompt(TWO_TURNS[:1]).tolist() == ids_of(
        tokenizer, TWO_TURNS[:1], add_generation_prompt=True
    )
    assert taken.stop_ids == (*base.stop_ids, tokenizer.convert_tokens_to_ids("<|end|>"))


def test_a_run_on_a_file_of_chats_validates_on_replies_and_resumes_on_another_layout(model, tmp_path):
    held = [chat(f"Half of {2 * n}?", f"{n}") for n in range(9)]
    valid = saved(tmp_path / "valid.jsonl", [{"messages": each} for each in held])
    run = [
        "train",
        "llama-tiny",
        f"model.init_from={model}",
        f"data.train={model.parent}/chats.jsonl",
        f"data.valid={valid}",
    ]
    run += ["data.seq_len=64", "batch.global_size=4", "train.steps=4", "optimizer.eps=1e-4", "monitoring.port=0"]
    log = launch(*run, f"out={tmp_path}/whole").ok().err
    assert "causal_lm learns only the replies of the 60 chats" in log and "cut the longer chats" in log
    launch(*run, f"out={tmp_path}/parted", "train.stop_at=2").ok()
    launch(*run, f"out={tmp_path}/parted", ranks=2).ok()
    assert_same_run(tmp_path / "parted", tmp_path / "whole")
    launch("export", tmp_path / "whole", "--out", tmp_path / "exported").ok()
    total, targets = summed_loss(tmp_path / "exported", held)
    assert history(tmp_path / "whole")[-1]["valid_loss"] == pytest.approx(total / targets, rel=1e-4)
