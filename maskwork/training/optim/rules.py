"""The update rules, by `optimizer.name`."""

from maskwork.training.optim.adafactor import Adafactor
from maskwork.training.optim.elementwise import Adagrad, AdamW, ScaledAdamW, Sgd
from maskwork.training.optim.muon import Muon
from maskwork.training.optim.update_rule import UpdateRule

UPDATE_RULES: dict[str, type[UpdateRule]] = {
    "adamw": AdamW,
    "adamw_scaled": ScaledAdamW,
    "adafactor": Adafactor,
    "muon": Muon,
    "adagrad": Adagrad,
    "sgd": Sgd,
}
