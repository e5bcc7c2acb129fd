"""Scores of predictions, from 0 to 100; correlations from -100."""

import logging
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike, NDArray

from maskwork.errors import require
from maskwork.rows.words import CJK

logger = logging.getLogger(__name__)

_POSITIVE = ("1", "true", "yes", "positive", "entailment", "equivalent", "label_1")
_HAS_CJK = re.compile(f"[{CJK}]")


def class_f1(gold: Sequence[str], predictions: Sequence[str], labels: Sequence[str]) -> float:
    """Of the positive class, where two classes have a plain one; otherwise the mean over classes."""
    positive = [label for label in labels if label.casefold() in _POSITIVE] if len(labels) == 2 else []
    hits = Counter(a for a, b in zip(gold, predictions, strict=True) if a == b)
    counts = Counter([*gold, *predictions])
    return 100 * fmean(2 * hits[label] / max(1, counts[label]) for label in positive or counts)


def pearson(gold: ArrayLike, predictions: ArrayLike) -> float:
    """Between two series of 0 and 1, this is Matthews' correlation. It counts as 0 if one series is constant."""
    series = np.array([gold, predictions], float)
    return 100 * float(np.corrcoef(series)[0, 1]) if np.ptp(series, axis=1).all() else 0.0


def correlations(gold: Sequence[float], predictions: Sequence[float]) -> dict[str, float]:
    if len(set(gold)) == 1 or len(set(predictions)) == 1:
        logger.warning("All the scores, or all the predictions, are equal. They have no correlation, so it is 0 here.")
    return {"pearson": pearson(gold, predictions), "spearman": pearson(_ranks(gold), _ranks(predictions))}


def _ranks(values: Sequence[float]) -> NDArray[np.float64]:
    """Equal values share the mean of their ranks."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    ranks: NDArray[np.float64] = (sizes.cumsum() - (sizes - 1) / 2)[group]
    return ranks


def answer_words(text: str, chinese: bool = False) -> list[str]:
    """SQuAD's normalisation. For Chinese, each character is a word, and all punctuation goes."""
    kept = "".join(
        c for c in text.lower() if c not in string.punctuation and not (chinese and unicodedata.category(c)[0] == "P")
    )
    return _HAS_CJK.sub(r" \g<0> ", kept).split() if chinese else re.sub(r"\b(a|an|the)\b", " ", kept).split()


def answer_scores(prediction: str, answers: Sequence[str], chinese: bool) -> tuple[float, float]:
    """Exact match and F1, against the closest of the answers. Having none is having the empty one."""
    predicted = answer_words(prediction, chinese)
    references = [words for answer in answers if (words := answer_words(answer, chinese))] or [[]]

    def f1(words: list[str]) -> float:
        return (
            2 * (Counter(words) & Counter(predicted)).total() / (len(words) + len(predicted))
            if words or predicted
            else 1.0
        )

    return 100.0 * (predicted in references), 100 * max(map(f1, references))


def is_chinese(text: str) -> bool:
    return _HAS_CJK.search(text) is not None


class _AnyScript:
    """rouge-score's own tokenizer drops everything but a-z and digits."""

    def tokenize(self, text: str) -> list[str]:
        return re.findall(rf"[{CJK}]|[^\W_{CJK}]+", text.lower())


def generation_scores(references: Sequence[Sequence[str]], predictions: Sequence[str]) -> dict[str, float]:
    """Corpus BLEU, and mean ROUGE F1 against each example's closest reference."""
    sacrebleu, rouge = (
        require(module, extra="scores", purpose="Scoring generated text")
        for module in ("sacrebleu", "rouge_score.rouge_scorer")
    )
    sample = "".join(texts[0] for texts in references)
    chinese = len(_HAS_CJK.findall(sample)) * 5 > len(sample)
    latin = len(sample.encode()) < 1.01 * len(sample)
    columns = [
        [texts[index] if index < len(texts) else None for texts in references]
        for index in range(max(map(len, references)))
    ]
    bleu = (
        sacrebleu.BLEU(tokenize="zh" if chinese else "13a", force=True).corpus_score(list(predictions), columns).score
    )
    kinds = ["rouge1", "rouge2", "rougeL"]
    scorer = rouge.RougeScorer(
        kinds, use_stemmer=True, tokenizer=rouge.tokenizers.DefaultTokenizer(True) if latin else _AnyScript()
    )
    each = [
        scorer.score_multi(list(texts), prediction) for texts, prediction in zip(references, predictions, strict=True)
    ]
    return {"bleu": float(bleu)} | {kind: 100 * fmean(scores[kind].fmeasure for scores in each) for kind in kinds}
