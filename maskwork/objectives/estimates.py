"""What an objective will ask of the model, known without a tokenizer."""

from typing import NamedTuple

from maskwork.config import Config
from maskwork.objectives.base import ObjectiveContext, WeightedObjective
from maskwork.objectives.registry import build_objectives, run_objectives
from maskwork.rows import Vocabulary

_ANY_TOKENIZER = Vocabulary(
    size=2,
    special=frozenset({0}),
    named=dict.fromkeys(("pad", "bos", "eos", "cls", "sep", "mask"), 0),
    sentinels=(0,) * 2**16,
    modes=(0, 0, 0),
    fim=(0, 0, 0),
    pseudo=(0,),
)


def expected_choices(config: Config) -> list[WeightedObjective]:
    """The objectives of all the run's corpora."""
    context = ObjectiveContext(config.data.seq_len, _ANY_TOKENIZER, config.model, estimating=True)
    objectives = run_objectives(config)
    distinct = {repr(objective): objective for objective in objectives}  # Hundreds of corpora may have the same.
    built = {key: build_objectives(context, objective) for key, objective in distinct.items()}
    return [choice for objective in objectives for choice in built[repr(objective)]]


class RowShape(NamedTuple):
    """What copies of the text and private tokens make of a phase's rows."""

    length: int
    """The most tokens of a row. `data.seq_len` counts each token of text once."""
    visible_share: float
    """As `Objective.visible_share`, of the longest rows."""
    has_private_tokens: bool


def expected_row(config: Config) -> RowShape:
    """Validation takes micro-batches of as many rows, so its objectives count too."""
    readers = (config, config.changed(data={"train": tuple(config.data.valid.values())}) if config.data.valid else None)
    has_objective = not config.task or config.objective.is_contrastive
    objectives = [x.objective for reader in readers if reader and has_objective for x in expected_choices(reader)]
    copies, share = max(((each.copies, each.visible_share) for each in objectives), default=(0, 1.0))
    return RowShape(config.data.seq_len + copies, share, any(each.has_private_tokens for each in objectives))


def expected_targets(config: Config) -> int:
    """The number of targets in a typical row."""
    if config.task and not config.objective.is_contrastive:
        return (config.task.max_target or 64) // 2 if config.model.head == "lm" else 1
    choices = expected_choices(config)
    if not choices:
        return max(1, config.data.seq_len // 4)
    total = sum(choice.weight * choice.objective.predictions for choice in choices)
    return max(1, round(total / sum(choice.weight for choice in choices)))
