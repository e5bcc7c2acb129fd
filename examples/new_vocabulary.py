"""Teach a model another language, once with new tokens and once without, and compare the two.

python examples/new_vocabulary.py HuggingFaceTB/SmolLM2-135M TEXT HELD_OUT runs/vocabulary [KEY=VALUE]...

Both runs take the same number of steps, on rows of the same number of tokens, and so about the same time. The first
half trains only the token tables. They are compared in bits per byte, since their tokens differ.
"""

import argparse
import json
import subprocess
import sys

RECIPE = ("batch.global_size=8", "train.only=[embedding, output]", "checkpoint.keep=1")


def maskwork(*arguments):
    """Run a command, and return what it prints."""
    print("$ maskwork", *arguments, file=sys.stderr, flush=True)
    done = subprocess.run([sys.executable, "-m", "maskwork", *arguments], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "text", "held_out", "out"):
        parser.add_argument(name)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for both runs")
    parser.add_argument("--add", default="2000", help="how many tokens to add")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=128, help="tokens in a row, in training and in scoring")
    given = parser.parse_intermixed_args()

    tokenizer, rows = f"{given.out}/tokenizer", f"data.seq_len={given.length}"
    print(maskwork("data", "extend-tokenizer", given.model, given.text, "--add", given.add, "--out", tokenizer))

    def train(name, *settings):
        places = f"model.init_from={given.model}", f"data.train={given.text}", f"out={given.out}/{name}"
        maskwork("train", *RECIPE, *places, rows, *given.overrides, *settings)
        return f"{given.out}/{name}"

    steps = f"train.steps={given.steps}", f"phases=[{{after_step: {given.steps // 2}, train: {{only: null}}}}]"
    models = {
        "old tokens, untrained": given.model,
        "old tokens, trained": train("old-tokens", *steps),
        "new tokens, untrained": train(
            "untrained", f"data.tokenizer={tokenizer}", "train.steps=1", "optimizer.lr=0", "optimizer.warmup=0"
        ),
        "new tokens, trained": train("new-tokens", f"data.tokenizer={tokenizer}", *steps),
    }

    def score(model, *settings):
        return json.loads(maskwork("evaluate", "lm", model, "--data", given.held_out, rows, *settings, "--json"))

    for name, model in models.items():
        if "bits_per_byte" not in (scores := score(model)):  # A masked model has no likelihood, but it has this bound.
            scores = score(model, "objective.name=masked_diffusion")
        bits = scores.get("bits_per_byte")
        print(f"{name}: {bits:.3f} bits per byte" if bits else f"{name}: its tokenizer cannot spell the text")


if __name__ == "__main__":
    main()
