"""Each comparison: its input, our command and call, the peer's job, and how far their results agree."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from benchmarks.common import history
from maskwork.data_pipeline.readers import ReadOptions, read_lines, read_records
from maskwork.tasks.squad import read_questions

_ONE_EPOCH = ("task.epochs=1", "batch.global_size=32", "train.precision=fp32")


class Ours(NamedTuple):
    command: list[object]
    python: str | None
    """An expression whose value is what the command prints. It may use `maskwork`, `numpy` and `lines(path)`."""


class Sides(NamedTuple):
    ours: Ours
    theirs: dict[str, Any]
    agreement: Callable[[Any, Any], str]
    """Of what the two print."""


@dataclass(frozen=True)
class Inputs:
    """A draw of `count` examples from the corpora in `data`, written to `folder`."""

    data: Path
    folder: Path
    count: int
    seed: int

    def lines(self, name: str) -> list[str]:
        return [line.values for line in read_lines(self.data / name) if line.values.strip()]

    def reviews(self, name: str) -> list[dict[str, str]]:
        records = read_records(str(self.data / "classification/sst2" / name), ReadOptions(), ["sentence", "label"])
        return [{"text": record.text("sentence"), "label": record.text("label")} for record in records]

    def translations(self, name: str) -> list[dict[str, str]]:
        english, german = (self.lines(f"translation/multi30k/{name}.{language}.gz") for language in ("en", "de"))
        return [
            {"query": query, "document": document}
            for query, document in dict(zip(english, german, strict=False)).items()
        ]

    def drawn(self, items: Sequence[Any], name: str, count: int | None = None) -> str:
        chosen = random.Random(self.seed).sample(items, min(len(items), count or self.count))
        (self.folder / name).write_text("".join((x if isinstance(x, str) else json.dumps(x)) + "\n" for x in chosen))
        return str(self.folder / name)


class Case(NamedTuple):
    sides: Callable[[str, Inputs], Sides]
    model: str
    large: int
    """Examples of a large input."""


def _same(ours: Sequence[str], theirs: Sequence[str]) -> str:
    return f"{fmean(a.strip() == b.strip() for a, b in zip(ours, theirs, strict=True)):.1%} the same"


def _task(verb: str, *arguments: str, **files: object) -> Ours:
    options = [word for name, path in files.items() for word in (f"--{name}", path)]
    keywords = {name: str(path) for name, path in files.items()}
    return Ours([verb, *arguments, *options], f"maskwork.{verb}(*{arguments!r}, **{keywords!r})")


def embed(model: str, inputs: Inputs) -> Sides:
    path = inputs.drawn(inputs.lines("translation/ntrex/newstest2019-src.eng.txt"), "texts.txt")
    ours, theirs = (str(inputs.folder / f"{side}.npy") for side in ("ours", "theirs"))
    return Sides(
        Ours(
            ["embed", model, "--input", path, "--out", ours, "--pool", "mean"],
            f"numpy.save({ours!r}, maskwork.load({model!r}).embed(lines({path!r}), 'mean'))",
        ),
        {"work": "embed", "input": path, "out": theirs},
        lambda *_: f"within {abs(np.load(ours) - np.load(theirs)).max():.0e}",
    )


def predict(model: str, inputs: Inputs) -> Sides:
    path = inputs.drawn([review["text"] for review in inputs.reviews("dev.tsv")], "texts.txt")
    return Sides(
        _task("predict", "classify", model, data=path),
        {"work": "predict", "input": path},
        lambda ours, theirs: _same([line["prediction"] for line in ours["predictions"]], theirs),
    )


def _writing(model: str, path: str, beams: int, new_tokens: int, chat: bool = False) -> Sides:
    options = f"beams={beams}, max_new_tokens={new_tokens}, chat={chat}"
    return Sides(
        Ours(
            ["generate", model, "--input", path, "--beams", beams, "--max-new-tokens", new_tokens, *["--chat"] * chat],
            f"dict(outputs=maskwork.load({model!r}).generate(lines({path!r}), {options}))",
        ),
        {"work": "generate", "input": path, "beams": beams, "new_tokens": new_tokens, "chat": chat},
        lambda ours, theirs: _same(ours["outputs"], theirs),
    )


def continue_texts(model: str, inputs: Inputs) -> Sides:
    return _writing(model, inputs.drawn(inputs.lines("translation/ntrex/newstest2019-src.eng.txt"), "texts.txt"), 1, 32)


def chat(model: str, inputs: Inputs) -> Sides:
    questions = read_questions(str(inputs.data / "qa/squad-dev-v1.1.json.gz"), ReadOptions())
    return _writing(model, inputs.drawn([each.text.strip() for each in questions], "texts.txt"), 1, 48, chat=True)


def translate(model: str, inputs: Inputs) -> Sides:
    prompts = [f"translate English to German: {line}" for line in inputs.lines("translation/multi30k/val.en.gz")]
    return _writing(model, inputs.drawn(prompts, "texts.txt"), 4, 64)


def answer(model: str, inputs: Inputs) -> Sides:
    questions = read_questions(str(inputs.data / "qa/squad-dev-v1.1.json.gz"), ReadOptions())
    records = [{"context": q.context, "question": q.text, "answers": [a.text for a in q.answers]} for q in questions]
    path, said = inputs.drawn(records, "questions.jsonl"), inputs.folder / "said.jsonl"
    return Sides(
        _task("evaluate", "qa", model, data=path, predictions=said),
        {"work": "answer", "input": path},
        lambda _, theirs: _same([json.loads(line)["prediction"] for line in said.read_text().splitlines()], theirs),
    )


def likelihood(model: str, inputs: Inputs) -> Sides:
    lines, path = inputs.lines("translation/ntrex/newstest2019-src.eng.txt"), inputs.folder / "text.txt"
    start = random.Random(inputs.seed).randrange(len(lines) - inputs.count)
    path.write_text(" ".join(lines[start : start + inputs.count]))
    return Sides(
        _task("evaluate", "lm", model, "data.seq_len=1024", data=path),
        {"work": "likelihood", "input": str(path), "seq_len": 1024},
        lambda ours, theirs: f"loss {ours['text_loss']:.3f} and {theirs:.3f}",
    )


def _tuning(task: str, score: str, model: str, inputs: Inputs, *examples: Sequence[Any]) -> Sides:
    """`examples` are those to train on, and those to validate on."""
    train = inputs.drawn(examples[0], "train.jsonl", max(32, inputs.count))
    valid = inputs.drawn(examples[1], "valid.jsonl", max(8, inputs.count // 10))
    return Sides(
        _task("finetune", task, model, *_ONE_EPOCH, train=train, valid=valid, out=inputs.folder / "ours"),
        {"work": f"finetune_{task}", "input": train, "valid": valid, "out": str(inputs.folder / "theirs")},
        lambda ours, theirs: f"{score} {ours['last_scores'][score]:.1f} and {theirs:.1f}",
    )


def finetune(model: str, inputs: Inputs) -> Sides:
    return _tuning("classify", "accuracy", model, inputs, inputs.reviews("train.tsv.gz"), inputs.reviews("dev.tsv"))


def finetune_embedder(model: str, inputs: Inputs) -> Sides:
    return _tuning("embed", "recall_at_1", model, inputs, inputs.translations("train"), inputs.translations("val"))


def retrieve(model: str, inputs: Inputs) -> Sides:
    path = inputs.drawn(inputs.translations("train"), "pairs.jsonl")
    return Sides(
        _task("evaluate", "retrieval", model, data=path),
        {"work": "retrieve", "input": path},
        lambda ours, theirs: f"recall {ours['recall_at_1']:.1f} and {theirs:.1f}",
    )


def train_on_chats(model: str, inputs: Inputs) -> Sides:
    """Four of these chats about fill a row, so a step has as many as one of the peer's."""
    questions = read_questions(str(inputs.data / "qa/squad-dev-v1.1.json.gz"), ReadOptions())
    turns = ({"user": each.text, "assistant": each.answers[0].text} for each in questions)
    chats = [{"messages": [{"role": role, "content": text} for role, text in each.items()]} for each in turns]
    count, run = max(64, inputs.count), inputs.folder / "ours"
    path = inputs.drawn(chats, "chats.jsonl", count)
    settings = [f"model.init_from={model}", f"data.train={path}", f"out={run}", f"train.steps={count // 32}"]
    settings += ["data.seq_len=224", "batch.global_size=8", "train.valid_every=0", "train.precision=fp32"]
    return Sides(
        Ours(["train", *settings], f"maskwork.train(*{settings!r}).step"),
        {"work": "train_on_chats", "input": path, "out": str(inputs.folder / "theirs")},
        lambda _, theirs: f"{history(run)[-1]['total_tokens']:,} and {theirs:,} tokens",
    )


def extend_tokenizer(model: str, inputs: Inputs) -> Sides:
    path = inputs.drawn(inputs.lines("translation/multi30k/train.de.gz"), "texts.txt", max(200, inputs.count))
    add, ours, theirs = min(2000, max(20, inputs.count)), inputs.folder / "ours", inputs.folder / "theirs"

    def tokens(folder: Path) -> int:
        return len(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(Path(path).read_text()))

    return Sides(
        Ours(["data", "extend-tokenizer", model, path, "--add", add, "--out", ours], None),
        {"work": "extend_tokenizer", "input": path, "add": add, "out": str(theirs)},
        lambda *_: f"{tokens(ours):,} and {tokens(theirs):,} tokens",
    )


MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CASES = {
    "embed": Case(embed, MINILM, 2000),
    "embed-modernbert": Case(embed, "answerdotai/ModernBERT-base", 400),
    "predict": Case(predict, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", 872),
    "generate": Case(continue_texts, "HuggingFaceTB/SmolLM2-135M", 128),
    "generate-chat": Case(chat, "HuggingFaceTB/SmolLM2-135M-Instruct", 128),
    "generate-beams": Case(translate, "google-t5/t5-small", 200),
    "evaluate-qa": Case(answer, "distilbert/distilbert-base-cased-distilled-squad", 160),
    "evaluate-lm": Case(likelihood, "distilbert/distilgpt2", 500),
    "evaluate-retrieval": Case(retrieve, MINILM, 2000),
    "finetune": Case(finetune, MINILM, 2000),
    "finetune-embed": Case(finetune_embedder, MINILM, 2000),
    "train-chat": Case(train_on_chats, "HuggingFaceTB/SmolLM2-135M-Instruct", 1024),
    "extend-tokenizer": Case(extend_tokenizer, "HuggingFaceTB/SmolLM2-135M", 29000),
}
