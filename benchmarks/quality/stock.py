"""Fine-tuning an export as a user would: with transformers and torch, and nothing of ours."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import sacrebleu
import torch
import torch.nn.functional as F
import transformers

Pairs = Sequence[tuple[str, str]]
Model = Path | str
"""A folder, or a name on the hub."""
ROWS = 32


def classify(
    export: Model, pretrained: bool, train: Pairs, test: Pairs, seed: int, rate: float, epochs: int, valid: Pairs
) -> dict[str, float]:
    """`valid` is for choosing the rate."""
    model, tokenizer = _open(transformers.AutoModelForSequenceClassification, export, pretrained, seed)

    def encode(pairs: Pairs) -> Any:
        inputs = tokenizer([f" {text}" for text, _ in pairs], padding=True, truncation=True, return_tensors="pt")
        return inputs | {"labels": torch.tensor([int(label) for _, label in pairs])}

    @torch.no_grad()
    def accuracy(pairs: Pairs) -> float:
        right = [model(**batch).logits.argmax(1) == batch["labels"] for batch in map(encode, _batches(pairs))]
        return 100 * float(torch.cat(right).float().mean())

    _fit(model, torch.optim.AdamW(model.parameters(), rate), encode, train, epochs, seed)
    return {"score": accuracy(test), "valid_score": accuracy(valid)}


def translate(export: Model, pretrained: bool, train: Pairs, test: Pairs, seed: int) -> dict[str, float]:
    model, tokenizer = _open(transformers.AutoModelForSeq2SeqLM, export, pretrained, seed)

    def encode(pairs: Pairs) -> Any:
        sources, targets = ([f" {text}" for text in side] for side in zip(*pairs, strict=True))
        inputs = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
        return inputs | {"labels": inputs.labels.masked_fill(inputs.labels == tokenizer.pad_token_id, -100)}

    # Updates that scale with the parameter, as T5 was made for. Plain AdamW would handicap the random start.
    optimizer = transformers.Adafactor(model.parameters(), 2e-2, relative_step=False)
    _fit(model, optimizer, encode, train, 12, seed)
    written, references = [], []
    for pairs in _batches(test):
        inputs = encode(pairs)
        ids = model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], max_new_tokens=48)
        written += tokenizer.batch_decode(ids, skip_special_tokens=True)
        references += [reference for _, reference in pairs]
    return {"score": sacrebleu.corpus_bleu(written, [references]).score}


def probe(export: Model, train: Pairs, test: Pairs) -> dict[str, float]:
    """The accuracy of logistic regression on a frozen model's mean vector, and on which tokens occur."""
    scores = {}
    for name, pretrained in (("random", False), ("pretrained", True)):
        model, tokenizer = _open(transformers.AutoModel, export, pretrained, 0)
        sides = [_features(model.eval(), tokenizer, pairs) for pairs in (train, test)]
        vectors, bags, labels = zip(*sides, strict=True)
        scores[name] = _regress([(x - vectors[0].mean(0)) / vectors[0].std(0) for x in vectors], labels, 1e-2)
    return scores | {"bag of tokens": _regress(bags, labels, 2.5e-4)}


@torch.no_grad()
def _features(model: Any, tokenizer: Any, pairs: Pairs) -> list[torch.Tensor]:
    parts = []
    for batch in _batches(pairs):
        inputs = tokenizer([f" {text}" for text, _ in batch], padding=True, truncation=True, return_tensors="pt")
        real = inputs.attention_mask.float()
        mean = (model(**inputs).last_hidden_state * real[..., None]).sum(1) / real.sum(1, keepdim=True)
        bag = torch.zeros(len(batch), len(tokenizer)).scatter_(1, inputs.input_ids, real)
        parts.append((mean, bag, torch.tensor([float(label) for _, label in batch])))
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def _regress(features: Sequence[torch.Tensor], labels: Sequence[torch.Tensor], penalty: float) -> float:
    """Fit on the first of each, and score on the second."""
    weight, bias = (torch.zeros(size, requires_grad=True) for size in (features[0].shape[1], 1))
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = F.binary_cross_entropy_with_logits(features[0] @ weight + bias, labels[0])
        (value := value + penalty * weight.square().sum()).backward()
        return value

    optimizer.step(loss)
    return 100 * float(((features[1] @ weight + bias > 0) == labels[1]).float().mean())


def _open(auto: Any, export: Model, pretrained: bool, seed: int) -> tuple[Any, Any]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(seed)
    model = (
        auto.from_pretrained(export)
        if pretrained
        else auto.from_config(transformers.AutoConfig.from_pretrained(export))
    )
    return model, transformers.AutoTokenizer.from_pretrained(export)


def _batches(pairs: Pairs, rng: random.Random | None = None) -> list[Pairs]:
    """Of like length, to save padding; with `rng`, only roughly so, and in a random order."""
    ordered = sorted(pairs, key=lambda pair: len(pair[0]) * (rng.uniform(0.7, 1.3) if rng else 1))
    batches = [ordered[start : start + ROWS] for start in range(0, len(ordered), ROWS)]
    return rng.sample(batches, len(batches)) if rng else batches


def _fit(model: Any, optimizer: Any, encode: Callable[[Pairs], Any], train: Pairs, epochs: int, seed: int) -> None:
    rng = random.Random(seed)
    steps = epochs * len(_batches(train))
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    model.train()
    for _ in range(epochs):
        for pairs in _batches(train, rng):
            model(**encode(pairs)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model.eval()
