"""What an objective will ask of the model, known without a tokenizer."""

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
)


def expected_choices(config: Config) -> list[WeightedObjective]:
    """The objectives of all the run's corpora."""
    context = ObjectiveContext(config.data.seq_len, _ANY_TOKENIZER, config.model, estimating=True)
    objectives = run_objectives(config)
    distinct = {repr(objective): objective for objective in objectives}  # Hundreds of corpora may have the same.
    built = {key: build_objectives(context, objective) for key, objective in distinct.items()}
    return [choice for objective in objectives for choice in built[repr(objective)]]


def expected_targets(config: Config) -> int:
    """The number of targets in a typical row."""
    if config.task:
        return (config.task.max_target or 64) // 2 if config.model.head == "lm" else 1
    choices = expected_choices(config)
    if not choices:
        return max(1, config.data.seq_len // 4)
    total = sum(choice.weight * choice.objective.predictions for choice in choices)
    return max(1, round(total / sum(choice.weight for choice in choices)))
