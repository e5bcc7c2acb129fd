"""Attack a reader on held-out articles, harden it on the others, and score it again."""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import maskwork, print_table
from maskwork.data_pipeline.readers import ReadOptions
from maskwork.tasks.squad import Question, in_squad_layout, read_questions


def sample(path: Path, questions: Sequence[Question], count: int) -> Path:
    path.write_text(json.dumps(in_squad_layout(random.Random(0).sample(list(questions), min(count, len(questions))))))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("squad", help="SQuAD 1.1's dev file")
    parser.add_argument("addsent", help="AddSent")
    parser.add_argument("--model", default="distilbert/distilbert-base-cased-distilled-squad")
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--per-round", type=int, default=80)
    parser.add_argument("--precision", default="fp32", help="bf16 is faster where the processor has it")
    parser.add_argument("--keep", type=Path, help="a folder to leave the files in; a second run goes on from them")
    options = parser.parse_args()
    everything = read_questions(options.squad, ReadOptions())
    precision = f"train.precision={options.precision}"
    articles = set(sorted({question.title for question in everything})[::4])
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        # Short passages are cheaper to attack, and teach the same.
        others = [q for q in everything if q.title not in articles and len(q.context) < 700]
        addsent = [q for q in read_questions(options.addsent, ReadOptions()) if q.title in articles and "-turk" in q.id]
        files = {
            "Clean": sample(folder / "clean.json", [q for q in everything if q.title in articles], options.questions),
            "More clean": sample(folder / "more.json", [q for q in everything if q.title in articles], 500),
            "AddSent": sample(folder / "addsent.json", addsent, 2 * options.questions),
        }
        train = sample(folder / "train.json", others, 2000)
        valid = sample(folder / "valid.json", others[::-1], 50)

        def attacked(model: object, name: str, *settings: str) -> Path:
            if not (out := folder / f"{name}.json").exists():
                started = time.perf_counter()
                result = maskwork("attack", model, "--data", files["Clean"], "--out", out, precision, *settings)
                print(name, result, f"{time.perf_counter() - started:.0f} s", flush=True)
            return out

        def f1(model: object, file: Path) -> str:
            return f"{maskwork('evaluate', 'qa', model, '--data', file)['f1']:.1f}"

        files |= {
            "Random insertions": attacked(options.model, "random", "attack.steps=0"),
            "Attacks on the original": attacked(options.model, "attacked"),
        }
        rows = [{"Reader": "Original"} | {name: f1(options.model, file) for name, file in files.items()}]
        print(rows[0], flush=True)
        hardened = folder / "hardened"
        started = time.perf_counter()
        settings = (
            f"harden.rounds={options.rounds}",
            f"harden.share={options.per_round / 2000}",
            "task.epochs=2",
            "batch.global_size=8",
            "train.valid_every=0",
            "monitoring.port=0",
            precision,
        )
        print(
            maskwork("harden", options.model, "--train", train, "--valid", valid, "--out", hardened, *settings),
            f"{time.perf_counter() - started:.0f} s",
        )
        rows.append({"Reader": "Hardened"} | {name: f1(hardened, file) for name, file in files.items()})
        print(rows[1], flush=True)
        rows[1]["Fresh attacks, on half"] = f1(
            hardened, attacked(hardened, "fresh", f"--limit={options.questions // 2}")
        )
    print_table(rows)


if __name__ == "__main__":
    main()
