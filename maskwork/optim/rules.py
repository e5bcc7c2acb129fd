"""The update rules, by `optimizer.name`."""

from maskwork.optim.adafactor import Adafactor
from maskwork.optim.elementwise import Adagrad, AdamW, ScaledAdamW, Sgd
from maskwork.optim.muon import Muon
from maskwork.optim.update_rule import UpdateRule

UPDATE_RULES: dict[str, type[UpdateRule]] = {
    "adamw": AdamW,
    "adamw_scaled": ScaledAdamW,
    "adafactor": Adafactor,
    "muon": Muon,
    "adagrad": Adagrad,
    "sgd": Sgd,
}
