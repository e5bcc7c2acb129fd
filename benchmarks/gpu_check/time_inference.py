"""The process that times one model's inference from Python, beside a plain script with transformers."""

import argparse
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import maskwork
from benchmarks.gpu_check.checks import Figures
from benchmarks.gpu_check.runs import made_up_documents

PEER_ROWS = 32
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_SENTENCE, _PAGE = 100, 2500
"""Their median lengths in characters."""


class Peer:
    """transformers on padded batches."""

    def __init__(self, folder: Path, precision: str) -> None:
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self.model = load_model(folder, _DTYPES[precision]).to("cuda")

    def inputs(self, texts: list[str], **options: Any) -> dict[str, torch.Tensor]:
        encoded = self.tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False, **options)
        return {name: values.to("cuda") for name, values in encoded.items()}

    def texts(self, count: int, characters: int, most_tokens: int) -> list[str]:
        """Made-up texts that both sides take whole."""
        texts = made_up_documents(3 * count * characters, characters, spread=0.5)[:count]
        cut = self.tokenizer(texts, add_special_tokens=False, truncation=True, max_length=most_tokens)
        return self.tokenizer.batch_decode(cut["input_ids"])

    @torch.inference_mode()
    def embed(self, texts: list[str]) -> torch.Tensor:
        encoder = self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model.base_model
        vectors = []
        for start in range(0, len(texts), PEER_ROWS):
            inputs = self.inputs(texts[start : start + PEER_ROWS])
            states, mask = encoder(**inputs).last_hidden_state, inputs["attention_mask"][..., None]
            vectors.append((states.float() * mask).sum(1) / mask.sum(1))
        return torch.cat(vectors).cpu()

    def generate(self, prompts: list[str], new_tokens: int) -> list[str]:
        continues = not self.model.config.is_encoder_decoder
        inputs = self.inputs(prompts, padding_side="left" if continues else "right")
        written = self.model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False).cpu()
        return self.tokenizer.batch_decode(
            written[:, inputs["input_ids"].shape[1] if continues else 0 :], skip_special_tokens=True
        )


def load_model(folder: Path, dtype: torch.dtype) -> Any:
    model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return model_class.from_pretrained(folder, dtype=dtype).eval()


def writing_only_text(export: Path, copy: Path) -> Path:
    """A model that has hardly learned may write nothing but special tokens, or end at once. This copy does neither."""
    model, tokenizer = load_model(export, torch.float32), transformers.PreTrainedTokenizerFast.from_pretrained(export)
    rows = model.get_output_embeddings().weight.data
    rows[[*tokenizer.added_tokens_decoder, *range(len(tokenizer), len(rows))]] = 0
    model.save_pretrained(shutil.copytree(export, copy, ignore=shutil.ignore_patterns("model*")))
    return copy


def race(name: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> tuple[Figures, Any, Any]:
    """Each side runs twice. The first time includes loading the weights and compiling; the second is compared."""
    figures, results = {}, []
    for side, work in (("", ours), ("peer_", theirs)):
        for which in ("first_", ""):
            started = time.perf_counter()
            result = work()  # It is on the host, so the device has finished.
            figures[f"{name}_{side}{which}seconds"] = time.perf_counter() - started
        results.append(result)
    figures[f"{name}_speed_up"] = figures[f"{name}_peer_seconds"] / figures[f"{name}_seconds"]
    return figures, *results


def measure(folder: Path, options: argparse.Namespace) -> Figures:
    model = maskwork.load(folder, device="cuda", precision=options.precision)
    peer, most_tokens = Peer(folder, options.precision), options.length // 2

    def embedding(name: str, count: int, characters: int) -> Figures:
        texts = peer.texts(count, characters, most_tokens)
        figures, ours, theirs = race(name, lambda: model.embed(texts).cpu(), lambda: peer.embed(texts))
        return figures | {f"{name}_cosine": torch.cosine_similarity(ours.float(), theirs).min().item()}

    def generation(count: int) -> Figures:
        prompts = peer.texts(count, _SENTENCE, most_tokens)
        figures, *texts = race(
            "generate", lambda: model.generate(prompts, max_new_tokens=count), lambda: peer.generate(prompts, count)
        )
        # Two empty texts prove nothing.
        same = [ours.strip() == theirs.strip() for ours, theirs in zip(*texts, strict=True) if ours or theirs]
        return figures | {"same_texts": sum(same) / max(1, len(same)), "compared_texts": len(same)}

    figures = embedding("sentences", options.texts, _SENTENCE) | embedding("pages", options.texts // 4, _PAGE)
    if peer.model.can_generate():
        figures |= generation(options.new_tokens)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (("answer", Path), ("model", Path), ("precision", str)):
        parser.add_argument(name, type=kind)
    for name in ("texts", "new_tokens", "length"):
        parser.add_argument(name, type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.answer.parent) as scratch:
        figures = measure(writing_only_text(options.model, Path(scratch, "model")), options)
    options.answer.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
