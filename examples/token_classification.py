"""Fine-tune an export to give each word a tag, as in named-entity recognition, with stock transformers.

    python examples/token_classification.py EXPORT train.conll valid.conll --out tagger

A file has a word on each line, with its tag in the last column, and a blank line after each sentence.
"""

import argparse
import random
import re
from pathlib import Path

import torch
import transformers

IGNORED = -100
"""The label that transformers leaves out of the loss."""


def read_sentences(path):
    """Each sentence as its words and their tags."""
    sentences = []
    for block in re.split(r"\n\s*\n", path.read_text("utf-8-sig").strip()):
        rows = [line.split() for line in block.splitlines() if not line.startswith("-DOCSTART-")]
        if short := [row for row in rows if len(row) < 2]:
            raise SystemExit(f"{path}: the line {' '.join(short[0])!r} needs a word and a tag.")
        if rows:
            sentences.append(([row[0] for row in rows], [row[-1] for row in rows]))
    if not sentences:
        raise SystemExit(f"{path} holds no sentences.")
    return sentences


def encode(sentences, tokenizer, tag_ids):
    """A batch in which the first token of each word has the word's tag.

    The words are joined with spaces, since most tokenizers make the space a part of the next word's first token.
    """
    batch = tokenizer([" ".join(words) for words, _ in sentences], padding=True, return_tensors="pt")
    labels = torch.full_like(batch.input_ids, IGNORED)
    for row, (words, tags) in enumerate(sentences):
        start = 0
        for word, tag in zip(words, tags, strict=True):
            if (place := batch.char_to_token(row, start)) is None:
                raise SystemExit(f"The tokenizer drops the word {word!r}, so it cannot be tagged.")
            labels[row, place] = tag_ids[tag]
            start += len(word) + 1
    return batch | {"labels": labels}


def batches(sentences, size=32):
    return [sentences[start : start + size] for start in range(0, len(sentences), size)]


@torch.no_grad()
def accuracy(model, tokenizer, sentences):
    """The share of the words that get the right tag, in percent."""
    model.eval()
    right = []
    for part in batches(sentences):
        batch = encode(part, tokenizer, model.config.label2id).to(model.device)
        right.append((model(**batch).logits.argmax(2) == batch["labels"])[batch["labels"] != IGNORED])
    return 100 * float(torch.cat(right).float().mean())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("export", help="a folder from `maskwork export`")
    parser.add_argument("train", type=Path)
    parser.add_argument("valid", type=Path)
    parser.add_argument("--out", required=True, help="the folder for the fine-tuned model")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=5e-5)
    options = parser.parse_args(arguments)

    transformers.set_seed(0)
    train, valid = read_sentences(options.train), read_sentences(options.valid)
    names = sorted({tag for _, tags in train + valid for tag in tags})
    tag_ids = {name: number for number, name in enumerate(names)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.export)
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        options.export, id2label=dict(enumerate(names)), label2id=tag_ids
    ).to("cuda" if torch.cuda.is_available() else "cpu")

    optimizer, steps = torch.optim.AdamW(model.parameters(), options.lr), options.epochs * len(batches(train))
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for epoch in range(1, options.epochs + 1):
        model.train()
        for part in batches(random.sample(train, len(train))):
            model(**encode(part, tokenizer, tag_ids).to(model.device)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        print(f"Epoch {epoch}: {accuracy(model, tokenizer, valid):.1f}% of the held-out words have the right tag.")
    model.save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)


if __name__ == "__main__":
    main()
