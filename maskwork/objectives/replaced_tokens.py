"""Replaced-token detection (Clark et al., 2020): the settings of its masks.

Its rows are masked as for `masked_lm`. `steps/replaced_tokens.py` fills the masks in.
"""

from maskwork.config.methods.networks import GeneratorSettings
from maskwork.objectives.cloze import MaskingSettings, Probability


class ReplacedSettings(GeneratorSettings, MaskingSettings):
    """The settings of `replaced_tokens`."""

    random_share: Probability = 0.0
    """Share of the predicted tokens that the generator sees as a random token, and not the mask."""
    kept_share: Probability = 0.15
    """Share of the predicted tokens that the generator sees as they are."""
