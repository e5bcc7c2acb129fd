"""Steps by name."""

import pkgutil
from collections.abc import Sequence

from maskwork.config import Config, Section, validate
from maskwork.config.data import StepConfig
from maskwork.errors import UserError, did_you_mean
from maskwork.io.users_code import import_users_code
from maskwork.models import Model
from maskwork.steps.implied import implied_step
from maskwork.steps.step import Step

STEPS = {"plain": "maskwork.steps.step:Step"}


def checked_step(config: StepConfig) -> StepConfig:
    """The section with the step's defaults filled in. This imports a user's step."""
    _, settings = _named(config)
    return StepConfig(name=config.name, **settings.model_dump(mode="json"))


def check_step(phases: Sequence[Config]) -> None:
    """Refuse a run whose phases its step cannot train."""
    kind, _ = _step_of(phases[0])
    kind.check(phases)


def build_step(config: Config, model: Model) -> Step:
    """The run's step around its whole model. What the step declares is checked now, before anything trains."""
    kind, settings = _step_of(config)
    step = kind(model, settings)
    step.begin_phase(config)
    _ = step.probes
    return step


def _step_of(config: Config) -> tuple[type[Step], Section]:
    """The one that the settings imply, if they do. A user's step may then be a subclass of it."""
    kind, settings = _named(config.step)
    if (implied := implied_step(config)) is None:
        return kind, settings
    needed = pkgutil.resolve_name(implied.path)
    if kind is not Step and not issubclass(kind, needed):
        raise UserError(
            f"{implied.cause} needs the step {implied.path}. Leave step.name out, or make {config.step.name} a "
            "subclass of that."
        )
    return needed if kind is Step else kind, settings


def _named(config: StepConfig) -> tuple[type[Step], Section]:
    name = config.name
    if name not in STEPS and ":" not in name:
        raise UserError(f"Unknown step '{name}'. {did_you_mean(name, list(STEPS))} Name your own as module:Class.")
    kind = pkgutil.resolve_name(STEPS[name]) if name in STEPS else import_users_code(name, "step")
    if not (isinstance(kind, type) and issubclass(kind, Step)):
        raise UserError(f"step.name={name} is no subclass of maskwork.steps.Step.")
    return kind, validate(kind.Settings, config.model_extra or {}, "step")
