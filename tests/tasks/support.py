"""Made-up tasks that a tiny model can learn in a few dozen steps."""

import json
import random

from tests.ranks import launch

COLOURS = ("red", "green", "blue", "black")
FILLER = ("the", "value", "of", "a", "name", "is", "in", "class")
QUICK = ("optimizer.lr=3e-3", "batch.global_size=16", "model.dropout=0", "monitoring.port=0")


def words(rng, count):
    return " ".join(rng.choices(FILLER, k=count))


def labelled(path, count, pairs=False):
    rng = random.Random(count)
    rows = [
        (f"{words(rng, rng.randrange(1, 5))} {colour * 2}", *[words(rng, 2)] * pairs, label)
        for colour, label in rng.choices([("red", "warm"), ("blue", "cold")], k=count)
    ]
    path.write_text(
        "".join(
            ",".join(row) + "\n" for row in [(*(("sentence1", "sentence2") if pairs else ("text",)), "label"), *rows]
        )
    )
    return path


def questions(path, count, impossible=False):
    """The answer is the passage's one colour, often beyond the first window."""
    rng, paragraphs = random.Random(count), []
    for number in range(count):
        before = f"The {words(rng, rng.randrange(2, 24))}. It is "
        colour = "" if impossible and number % 4 == 0 else rng.choice(COLOURS)
        entry = {
            "id": f"q{number}",
            "question": "What?",
            "answers": [{"text": colour, "answer_start": len(before)}] * bool(colour),
        }
        context = f"{before}{colour or 'a'} {words(rng, 2)}. The {words(rng, 3)}."
        paragraphs.append({"context": context, "qas": [entry | ({"is_impossible": not colour} if impossible else {})]})
    path.write_text(json.dumps({"version": "1.1", "data": [{"title": "Colours", "paragraphs": paragraphs}]}, indent=1))
    return path


def result_of(*arguments, **options):
    return json.loads(launch(*arguments, "--json", **options).ok().out)


def finetune(task, model, train, valid, out, *settings, **options):
    return result_of(
        "finetune", task, model, "--train", train, "--valid", valid, "--out", out, *QUICK, *settings, **options
    )


def predictions(path):
    return [json.loads(line)["prediction"] for line in path.read_text().splitlines()]
