"""A new run's settings and data, as start-up makes them, for tests that train nothing."""

from pathlib import Path

from maskwork.config.loading import Command
from maskwork.distributed.collective import Collective
from maskwork.planning.facts import Facts
from maskwork.training.facts import facts_of, resolve_new_run, with_expected_vocabulary
from maskwork.training.inputs import prepare_inputs


def recipe_of(values):
    """Without a vocabulary, unless the settings give one."""
    return resolve_new_run(Command.of(values))[0]


def settings_of(values):
    return recipe_of(values).settings


def config_of(values):
    """With the vocabulary that the run would probably have."""
    return with_expected_vocabulary(recipe_of(values)).settings


def prepared(values):
    """The settings with their vocabulary, and the `TrainingInputs`. Raw text is prepared in `out`."""
    recipe, saved = resolve_new_run(Command.of(values))
    facts, cache = Facts(initial_model=saved and facts_of(saved)), Path(values["out"], "data")
    recipe, inputs = prepare_inputs(recipe, facts, saved, None, cache, Collective())
    return recipe.settings, inputs
