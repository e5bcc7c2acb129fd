"""A step with a second loss term, as a user writes one: `step.name=tests.steps.penalised:Penalised`."""

from maskwork.config import Section
from maskwork.steps import HiddenStateLoss, Step


class Penalised(Step):
    """Keeps the hidden states of one layer small."""

    class Settings(Section):
        layer: str = "blocks.0"
        weight: float = 0.1

    def declare_terms(self):
        penalty = HiddenStateLoss(
            "penalty", weight=self.settings.weight, layer=self.settings.layer, losses=lambda x: x.square().sum(2)
        )
        return [*super().declare_terms(), penalty]
