"""`maskwork evaluate pairs` beside the same calculation in transformers, for a causal model or a BERT."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.common import maskwork, print_table


@torch.no_grad()
def log_probability(model: Any, tokenizer: Any, text: str) -> float:
    if tokenizer.mask_token is None:
        ids = torch.tensor([tokenizer.bos_token_id, *tokenizer(text).input_ids])
        logits, labels = model(ids[None, :-1]).logits[0], ids[1:]
    else:
        ids = torch.tensor(tokenizer(text).input_ids)
        masks = torch.eye(len(ids), dtype=torch.bool)[1:-1]  # A row for each token between CLS and SEP
        states = model.bert(torch.where(masks, tokenizer.mask_token_id, ids)).last_hidden_state
        logits, labels = model.cls(states[masks]), ids[1:-1]
    return -float(torch.nn.functional.cross_entropy(logits, labels, reduction="sum"))


def compare(name: str, data: Path, limit: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        said = Path(scratch, "said.jsonl")
        result = maskwork("evaluate", "pairs", name, "--data", data, "--limit", limit, "--predictions", said)
        lines = list(map(json.loads, said.read_text().splitlines()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    auto = transformers.AutoModelForMaskedLM if tokenizer.mask_token else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(name)
    ours = torch.tensor([[line["log_p_good"], line["log_p_bad"]] for line in lines])
    theirs = torch.tensor([[log_probability(model, tokenizer, line[key]) for key in ("good", "bad")] for line in lines])
    return {
        "Model": name,
        "Pairs": result["examples"],
        "maskwork": f"{result['accuracy']:.2f}",
        "transformers": f"{100 * (theirs[:, 0] > theirs[:, 1]).float().mean():.2f}",
        "Largest difference in a log-probability": f"{(ours - theirs).abs().max():.0e}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of BLiMP's files")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--limit", type=int, default=1000, help="pairs of each file")
    options = parser.parse_args()
    print_table([compare(name, options.data, options.limit) for name in options.models])


if __name__ == "__main__":
    main()
