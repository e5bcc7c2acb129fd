"""The kinds of a model's tensors, and which of them `train.only` freezes."""

from collections.abc import Collection

from maskwork.config.training import TensorKind
from maskwork.errors import UserError
from maskwork.model_parallel.param_spec import ParamSpec
from maskwork.models import Model


def tensor_kinds(model: Model) -> dict[str, TensorKind]:
    """The kind of each parameter of a whole model. A table that is tied to the output layer is an embedding."""
    params = model.params
    in_first, in_head = set(params.used_by(model.layers[0])), set(params.used_by(model.layers[-1]))

    def kind(spec: ParamSpec) -> TensorKind:
        if spec.name in in_first and len(spec.shape) > 1 and not spec.is_linear_map:
            return "embedding"
        if spec.name in in_head and (spec.is_by_token or spec.name.startswith("task.")):
            return "output"
        return "matrices" if spec.is_linear_map else "vectors"

    return {name: kind(params.specs[name]) for name in params.used_by(model)}


def frozen_tensors(model: Model, only: Collection[TensorKind] | None) -> set[str]:
    """The names of the parameters that are of none of these kinds."""
    if only is None:
        return set()
    kinds = tensor_kinds(model)
    frozen = {name for name, kind in kinds.items() if kind not in only}
    if len(frozen) == len(kinds):
        tied = " Its output layer is its embedding table." if "output" in only else ""
        raise UserError(
            f"train.only=[{', '.join(only)}] leaves nothing of this model to train.{tied} "
            f"Choose from: {', '.join(sorted(set(kinds.values())))}."
        )
    return frozen
