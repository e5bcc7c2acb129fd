"""How well a model finds the German translations of Multi30k's test sentences, after equal processor time.

One model is trained by `contrastive`. The controls start from the same weights: `masked_lm` on the same text, and
sentence-transformers' loss without caching on the same pairs. All have one constant rate, and one thread.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import maskwork
from benchmarks import common
from benchmarks.embedders.sides import Peer, our_run, translations
from maskwork.runs.layout import RunFiles

_WARMUP = 10


def train_for(seconds: float, run: dict[str, Any], rate: float) -> int:
    """The time counts from the end of the first step. Returns the number of steps."""
    ends = list[float]()

    def stop_in_time(record: object) -> None:
        ends.append(time.process_time())
        if ends[-1] - ends[0] >= seconds:
            RunFiles(Path(run["out"])).stop.touch()

    optimizer = {"name": "adamw", "lr": rate, "warmup": _WARMUP, "schedule": "constant"}
    return maskwork.train(run, {"optimizer": optimizer}, "train.steps=1000000", on_step=stop_in_time).step


def train_peer_for(seconds: float, peer: Peer, rate: float) -> int:
    """Its tokenising does not count."""
    steps = 0
    while seconds > 0:
        steps += 1
        peer.optimizer.param_groups[0]["lr"] = rate * min(1, steps / _WARMUP)
        step, started = peer.next_step(), time.process_time()
        step()
        seconds -= (time.process_time() - started) * (steps > 1)
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("multi30k", type=Path)
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--rate", type=float, default=1e-3)
    options = parser.parse_args()
    common.keep_freed_memory()
    torch.set_num_threads(1)
    model, seconds, rate, results = options.model, options.seconds, options.rate, []
    with tempfile.TemporaryDirectory() as name:
        train, test, text, out = (Path(name, each) for each in ("train.jsonl", "test.jsonl", "text.jsonl", "runs"))
        pairs = translations(options.multi30k, "train", train)
        translations(options.multi30k, "test_2016_flickr", test)
        text.write_text("".join(json.dumps({"text": " ".join(pair.values())}) + "\n" for pair in pairs))

        def score(training: str, steps: int, trained: str | Path) -> None:
            scores = common.maskwork("evaluate", "retrieval", trained, "--data", test)
            shown = {key: f"{scores[key]:.1f}" for key in ("recall_at_1", "ndcg_at_10")}
            results.append({"Training": training, "Steps": steps} | shown)

        score("none", 0, model)
        run = our_run(model, train, out / "contrastive", options.rows)
        score("`contrastive`", train_for(seconds, run, rate), run["out"])
        run |= {"objective": {"name": "masked_lm"}, "out": str(out / "masked"), "batch": {"global_size": 16}}
        run["data"]["train"] = str(text)
        score("`masked_lm`", train_for(seconds, run, rate), run["out"])
        steps = train_peer_for(seconds, peer := Peer(model, pairs, options.rows), rate)
        peer.model.save(str(out / "peer"), create_model_card=False)
        score("sentence-transformers", steps, out / "peer")
    common.print_table(results)


if __name__ == "__main__":
    main()
