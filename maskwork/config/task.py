"""A downstream task: its files' fields, its rows, and how its answers are decoded."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from maskwork.config.section import Key, Name, Section

INHERITED_KEYS = (
    *("input", "pair", "target", "prefix", "prompt"),
    *("max_length", "max_question", "overlap", "max_answer", "no_answer", "max_target"),
)
"""The keys of `task` that a fine-tuned model brings to the commands that use it."""


class DecodingConfig(Section):
    beams: Annotated[int, Field(gt=0, le=10_000)] = 1
    """Hypotheses kept for each input. One is greedy search."""
    max_new_tokens: PositiveInt = 64
    """The longest output. For `seq2seq`, and a model that was fine-tuned on it, the default is `task.max_target`."""
    length_penalty: float = 1.0
    """The power of the length that a finished hypothesis's score is divided by."""
    length_style: Literal["plain", "gnmt"] = "plain"
    """`plain` takes the length itself, as transformers does; `gnmt` takes (5 + length) / 6, as T5 and UniLM do."""
    early_stopping: bool = False
    """Stop as soon as `beams` hypotheses have finished."""
    no_repeat_ngram: NonNegativeInt = 0
    """Never write the same sequence of this many tokens twice; 0 turns the rule off."""
    repeatable: Annotated[tuple[str, ...], Key.TEXT] = ()
    """A sequence that has one of these tokens, such as ".", may repeat in spite of `no_repeat_ngram`."""
    temperature: NonNegativeFloat = 0
    """Above 0, tokens are sampled at this temperature; 0 takes the likeliest."""
    top_k: NonNegativeInt = 0
    """Sample among this many of the likeliest tokens; 0 for all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that together have this probability."""


class GenerationConfig(DecodingConfig):
    """The options of `generate`. Setting any of these three chooses the diffusion sampler."""

    diffusion_steps: PositiveInt | None = None
    """Forward passes; by default one for each new token."""
    diffusion_block: PositiveInt | None = None
    """Fill in blocks of this many tokens, from left to right; by default the output is one block."""
    diffusion_order: Literal["confidence", "random"] | None = None
    """Which masks a pass fills in: by default those that the model is surest of."""

    @property
    def asks_for_diffusion(self) -> bool:
        return bool(self.diffusion_steps or self.diffusion_block or self.diffusion_order)


class TaskConfig(Section):
    input: Annotated[Name | None, Key.TEXT | Key.FREE] = None
    """The field with the text: a name, a column's number, or a template such as "q: {question} c: {context}"."""
    pair: Annotated[Name | None, Key.TEXT | Key.FREE] = None
    """classify and regress: the field with the second text."""
    target: Annotated[Name | None, Key.TEXT | Key.FREE] = None
    """The field with the label or the score, or with the text to write or to find."""
    negatives: Annotated[tuple[Name, ...] | None, Key.TEXT | Key.FREE] = None
    """embed: the field, or fields, with hard negatives. By default those of a usual name; [] for none."""
    prefix: Annotated[str | None, Key.TEXT] = None
    """Text put before each input, such as "summarize: "."""
    prompt: Literal["none", "sst2", "mrpc", "qnli", "stsb"] | None = None
    """T5: the GLUE task whose prompt and words it is given. By default the one that the files plainly are of."""
    max_length: Annotated[PositiveInt | None, Key.FREE] = None
    """The most tokens of a row, in fine-tuning and in the commands that use its result. By default `data.seq_len` if
    you set that, and otherwise what the model takes; for `qa`, at most 384."""
    encoding: Annotated[str | None, Key.TEXT | Key.FREE] = None
    """The encoding of files that are not Unicode, such as gbk."""
    epochs: Annotated[PositiveFloat, Key.FREE] = 3
    """Passes over the examples, unless `train.steps` is set."""
    valid_limit: Annotated[PositiveInt | None, Key.FREE] = None
    """Score only the first so many examples during fine-tuning."""
    rows: Annotated[PositiveInt | None, Key.FREE] = None
    """The most examples in one forward pass when scoring. By default a pass is filled by tokens."""
    score_units: tuple[float, PositiveFloat] | None = None
    """regress: the zero and the unit in which a new head learns scores. By default their mean and spread, if they are
    far from 1 in size. Predictions and exports are in the file's own units."""
    max_question: PositiveInt | None = None
    """qa: the most tokens of a question. It never has more than half a row, which is the default."""
    overlap: NonNegativeInt = 128
    """qa: tokens that consecutive windows of a passage share; at most half a window."""
    max_answer: Annotated[PositiveInt | None, Key.FREE] = None
    """qa: the most tokens of a predicted answer. By default 30, or as many as the longest in fine-tuning has."""
    no_answer: Annotated[bool | None, Key.FREE] = None
    """qa: allow "no answer". By default if a file has an unanswerable question; in `predict`, as in fine-tuning."""
    max_target: PositiveInt | None = None
    """seq2seq: the most tokens of a target, with its end. By default 64, or as many as the longest has."""
    mask_rate: Annotated[float, Field(gt=0, le=1)] = 0.7
    """seq2seq with UniLM: share of a target's tokens that are predicted."""
    decoding: Annotated[DecodingConfig, Key.FREE] = Field(default_factory=DecodingConfig)
    """seq2seq: how outputs are written when scoring."""

    @field_validator("negatives", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        return [value] if isinstance(value, str | int) else value


class AttackConfig(Section):
    length: PositiveInt = 10
    """Tokens inserted into a passage."""
    candidates: Annotated[int, Field(ge=2)] = 200
    """Tokens that the insertion is chosen from."""
    steps: NonNegativeInt = 40
    """The most updates for one question. With 0 the insertion is random."""
    lr: PositiveFloat = 0.3
    """Adam's rate."""
    context_weight: NonNegativeFloat = 0.5
    """Weight of the loss that suppresses the true answer, beside the one that promotes a decoy."""
    similarity: NonNegativeFloat = 10
    """Weight of the insertion's cosine to the question, and to the answer's sentence."""
    repel: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The chance that the insertion is trained to differ from each of those two texts, and not to resemble it."""
    check_every: PositiveInt = 5
    """Updates between tests of the discrete text. The most harmful one is kept."""
    enough: Annotated[float, Field(ge=0, le=1)] = 0.02
    """Stop on a question once its true answer's probability is below this."""
    rows: PositiveInt = 8
    """Questions attacked together."""


class HardenConfig(Section):
    rounds: PositiveInt = 5
    """Rounds of attack and retraining."""
    share: Annotated[float, Field(gt=0, le=1)] = 0.05
    """Share of the training questions that each round attacks."""
    threshold: NonNegativeFloat | None = None
    """Stop early when the reader's mean loss on a round's fresh attacks is below this."""
