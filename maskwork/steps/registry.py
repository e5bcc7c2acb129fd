"""Steps by name."""

import pkgutil

from maskwork.config import Config, Section, validate
from maskwork.config.data import StepConfig
from maskwork.errors import UserError, did_you_mean
from maskwork.io.users_code import import_users_code
from maskwork.models import Model
from maskwork.steps.step import Step

STEPS = {"plain": "maskwork.steps.step:Step"}


def checked_step(config: StepConfig) -> StepConfig:
    """The section with the step's defaults filled in. This imports a user's step."""
    _, settings = _named(config)
    return StepConfig(name=config.name, **settings.model_dump(mode="json"))


def build_step(config: Config, model: Model) -> Step:
    """The run's step around its whole model. What the step declares is checked now, before anything trains."""
    kind, settings = _named(config.step)
    step = kind(model, settings)
    step.begin_phase(config)
    _ = step.probes
    return step


def _named(config: StepConfig) -> tuple[type[Step], Section]:
    name = config.name
    if name not in STEPS and ":" not in name:
        raise UserError(f"Unknown step '{name}'. {did_you_mean(name, list(STEPS))} Name your own as module:Class.")
    kind = pkgutil.resolve_name(STEPS[name]) if name in STEPS else import_users_code(name, "step")
    if not (isinstance(kind, type) and issubclass(kind, Step)):
        raise UserError(f"step.name={name} is no subclass of maskwork.steps.Step.")
    return kind, validate(kind.Settings, config.model_extra or {}, "step")
