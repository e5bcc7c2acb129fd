"""Downstream figures, beside transformers where it can give them. DATA is laid out as docs/contributing.md says."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.adversarial import sample
from benchmarks.common import maskwork, print_table
from maskwork import load
from maskwork.data_pipeline.readers import ReadOptions, read_lines
from maskwork.tasks.scores import answer_scores, generation_scores
from maskwork.tasks.squad import read_questions

T5, SMALL_BERT = "google-t5/t5-small", "google/bert_uncased_L-2_H-128_A-2"
READER = "distilbert/distilbert-base-cased-distilled-squad"
Figures = Iterator[tuple[str, str]]


def translation(data: Path, scratch: Path) -> Figures:
    import transformers

    sources, references = (
        [line.values for line in read_lines(data / f"translation/multi30k/val.{side}.gz")][:200]
        for side in ("en", "de")
    )
    prompts = [f"translate English to German: {source}" for source in sources]
    ours = load(T5)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)

    def peer(texts: list[str]) -> list[str]:
        """In batches of like length, as ours are."""
        ordered = sorted(texts, key=lambda text: len(tokenizer(text).input_ids))
        written = {}
        for start in range(0, len(texts), 32):
            batch = ordered[start : start + 32]
            ids = model.generate(**tokenizer(batch, padding=True, return_tensors="pt"), num_beams=4, max_new_tokens=64)
            written |= zip(batch, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
        return [written[text] for text in texts]

    for name, write in (("ours", lambda texts: ours.generate(texts, beams=4)), ("transformers", peer)):
        write(prompts[:2])
        started, outputs = time.perf_counter(), write(prompts)
        seconds = time.perf_counter() - started
        yield (
            f"Multi30k, 200 lines, {name}",
            f"BLEU {generation_scores([[text] for text in references], outputs)['bleu']:.2f} in {seconds:.1f} s",
        )


def classification(data: Path, scratch: Path) -> Figures:
    folder = data / "classification"
    yield (
        "MRPC dev, t5-small as it is",
        f"{maskwork('evaluate', 'classify', T5, '--data', folder / 'mrpc/dev.tsv')['accuracy'] * 4.08:.0f} of 408",
    )
    for name, train, valid, settings in (
        ("SST-2", "sst2/train.tsv.gz", "sst2/dev.tsv", ("train.steps=1000", "optimizer.lr=2e-4")),
        ("QNLI", "qnli/train-sample.json.gz", "qnli/dev.tsv.gz", ("task.epochs=2", "optimizer.lr=2e-4")),
    ):
        files = ("--train", folder / train, "--valid", folder / valid, "--out", scratch / name)
        result = maskwork(
            "finetune", "classify", SMALL_BERT, *files, *settings, "train.valid_every=0", "monitoring.port=0"
        )
        yield f"{name} dev, BERT L-2 H-128, last step", f"{result['last_scores']['accuracy']:.1f}%"


def reading(data: Path, scratch: Path) -> Figures:
    import transformers

    model = transformers.AutoModelForQuestionAnswering.from_pretrained(READER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(READER)
    questions = read_questions(str(data / "qa/adversarial-addsent.json.gz"), ReadOptions())
    for name, adversarial in (("unchanged", False), ("adversarial", True)):
        file = sample(scratch / f"{name}.json", [q for q in questions if ("-turk" in q.id) == adversarial], 200)
        theirs = []
        for question in read_questions(str(file), ReadOptions()):
            inputs = tokenizer(
                question.text,
                question.context,
                truncation="only_second",
                max_length=512,
                return_offsets_mapping=True,
                return_tensors="pt",
            )
            with torch.no_grad():
                output = model(inputs.input_ids)
            inside = torch.tensor([side == 1 for side in inputs.sequence_ids()])
            table = (output.start_logits.T + output.end_logits).masked_fill(
                ~(inside & inside[:, None]).triu().tril(29), -torch.inf
            )
            start, end = divmod(int(table.argmax()), len(inside))
            said = question.context[inputs.offset_mapping[0, start, 0] : inputs.offset_mapping[0, end, 1]]
            theirs.append(answer_scores(said, [answer.text for answer in question.answers], False)[1])
        yield (
            f"AddSent, 200 {name} questions",
            f"F1 {maskwork('evaluate', 'qa', READER, '--data', file)['f1']:.1f}; "
            f"transformers {sum(theirs) / len(theirs):.1f}",
        )


def summaries(data: Path, scratch: Path) -> Figures:
    """UniLM starts from the small BERT."""
    files = (
        "--train",
        data / "summarisation/scitldr/train.jsonl.gz",
        "--valid",
        data / "summarisation/scitldr/dev.jsonl.gz",
    )
    common = (
        "task.valid_limit=100",
        "task.max_target=40",
        "task.decoding.max_new_tokens=40",
        "task.decoding.no_repeat_ngram=3",
        "train.valid_every=0",
        "monitoring.port=0",
    )
    for name, model, settings in (
        (
            "t5-small",
            T5,
            (
                "task.prefix=summarize: ",
                "data.seq_len=192",
                "batch.global_size=8",
                "train.steps=50",
                "optimizer.lr=5e-4",
            ),
        ),
        (
            "UniLM",
            SMALL_BERT,
            ("model.family=unilm", "data.seq_len=192", "batch.global_size=16", "train.steps=250", "optimizer.lr=1e-3"),
        ),
    ):
        result = maskwork("finetune", "seq2seq", model, *files, "--out", scratch / name, *common, *settings)
        before, after = (
            "/".join(f"{result[when][kind]:.1f}" for kind in ("rouge1", "rouge2", "rougeL"))
            for when in ("first_scores", "last_scores")
        )
        yield (f"SciTLDR, 100 of dev, {name}", f"ROUGE-1/2/L {before} before, {after} after {result['step']} steps")


PARTS = {part.__name__: part for part in (translation, classification, reading, summaries)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            for name, figure in PARTS[part](options.data, Path(scratch)):
                print(f"{name}: {figure}", flush=True)
                rows.append({"Task": name, "Result": figure})
    print_table(rows)


if __name__ == "__main__":
    main()
