"""What the study trains: the Trainer's models, the speedruns with and without each choice, and other families."""

from typing import Any

from benchmarks.quality.sizes import Scale
from benchmarks.quality.trainer import MASK_RATE, WARMUP
from maskwork.config import read_settings

Recipe = dict[str, Any]

SPEEDRUNS = {"encoder": "speedrun", "decoder": "speedrun-decoder"}
OTHERS = {"bert": "BERT, short rows first", "xlnet": "XLNet", "diffusion": "Llama, by diffusion"}
PUBLISHED = "google/bert_uncased_L-2_H-128_A-2"
"""As wide as ours, but pretrained on billions of words. It shows what gain the fine-tuning here can find."""
TRAINERS_ATTENTION = "The Trainer's attention"


def trainers(kind: str, scale: Scale, rate: float) -> Recipe:
    """What the Trainer runs, in our settings. We run it too, to tell speed from recipe."""
    own = {
        "encoder": ("model.family=modernbert", f"model.window={scale.window}", f"objective.mask_rate={MASK_RATE}"),
        "decoder": ("model.family=llama", "model.tied=false"),
    }
    optimizer = {"lr": rate, "warmup": WARMUP, "schedule": "linear", "weight_decay": 0}
    return read_settings(_sized(scale), [{"optimizer": optimizer}, *own[kind]])


def speedrun(kind: str, scale: Scale) -> Recipe:
    """The preset in the scale's shape. Its steps keep their proportion to the Trainer's, and its heads their size."""
    preset, usual = read_settings(SPEEDRUNS[kind]), Scale()
    stretch, recipe = scale.steps / usual.steps, read_settings(preset, [_sized(scale)])
    recipe["model"]["heads"] = preset["model"]["heads"] * scale.width // usual.width
    recipe["train"]["steps"] = round(preset["train"]["steps"] * stretch)
    for phase in recipe.get("phases", ()):
        phase["after_step"] = round(phase["after_step"] * stretch)
    if "global_layers" in recipe["model"]:
        recipe["model"]["global_layers"] = [scale.layers - 1]
    return recipe


def changes(kind: str, scale: Scale, rate: float) -> dict[str, Recipe]:
    """The speedrun with one of its choices undone, by what takes that choice's place. `rate` is the Trainer's best."""
    ours = speedrun(kind, scale)
    lr, factors = ours["optimizer"]["lr"], ours["optimizer"]["lr_scale"]
    # What AdamW already trains keeps its rate.
    kept = {name: factors.get(name, 1) * lr / rate for name in ("embedding", "output", "vectors")}
    undone: dict[str, list[Any]] = {
        "AdamW for Muon": [{"optimizer": {"name": "adamw", "lr": rate, "lr_scale": kept}}],
        "One rate for all tensors": [{"optimizer": {"lr_scale": dict.fromkeys(factors, 1)}}],
    }
    if kind == "decoder":
        undone["A tied output"] = ["model.tied=true", "optimizer.lr_scale.embedding=1"]
        undone[TRAINERS_ATTENTION] = [f"model.heads={scale.heads}", "model.rope_base=10000"]
    else:
        first, *later = ours["phases"]
        undone["No causal start"] = [{"objective": first["objective"], "phases": later}]
        undone["One mask rate"] = [{"phases": [first | {"objective": first["objective"] | {"mask_rate": MASK_RATE}}]}]
        attention = {"heads": scale.heads, "window": scale.window, "global_layers": list(range(0, scale.layers, 3))}
        undone[TRAINERS_ATTENTION] = [{"model": attention}]
    return {title: read_settings(ours, settings) for title, settings in undone.items()}


def other(name: str, scale: Scale) -> Recipe:
    """A plain AdamW recipe on the Trainer's number of tokens. The inner sizes give about as many parameters."""
    short = [(0, scale.length // 4), (0.5, scale.length // 2), (0.65, scale.length)]
    rows = [{"data": {"seq_len": n}, "batch": {"global_size": scale.rows * scale.length // n}} for _, n in short]
    phases = [{"after_step": round(share * scale.steps)} | each for (share, _), each in zip(short, rows, strict=True)]
    own: dict[str, list[Any]] = {
        "bert": [
            *("model.family=bert", f"model.ffn={4 * scale.width}", "objective.mask_rate=0.3"),
            rows[0] | {"phases": phases[1:]},
        ],
        "xlnet": [
            *("model.family=xlnet", f"model.ffn={7 * scale.width // 2}", "model.memory=0"),
            f"objective.num_predict={scale.length // 4}",
        ],
        "diffusion": ["model.family=llama", "objective.name=masked_diffusion"],
    }
    optimizer = {"lr": scale.rate / 2, "betas": [0.9, 0.98], "warmup": 0.03, "schedule": "wsd", "decay": 0.25}
    return read_settings(_sized(scale), [{"optimizer": optimizer}, "model.init_std=0.06", *own[name]])


def _sized(scale: Scale) -> Recipe:
    return {
        "model": {key: getattr(scale, key) for key in ("layers", "width", "heads", "ffn")} | {"dropout": 0},
        "data": {"seq_len": scale.length},
        "batch": {"global_size": scale.rows},
        "train": {"steps": scale.steps},
    }
