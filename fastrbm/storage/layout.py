"""Every name in a model file. Fields may be renamed freely, but these strings never change."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrbm.data.schema import Schema
from fastrbm.learners.adaptive import AdaptiveLearner
from fastrbm.learners.collapse import Guard
from fastrbm.learners.learner import Learner
from fastrbm.learners.moments import Moments
from fastrbm.learners.pcd import Chains, PcdLearner
from fastrbm.learners.relu_layer import ReluLayerLearner
from fastrbm.learners.relu_rbm import ReluRbmLearner
from fastrbm.storage.saved import SavedModel, Tabulated, schedule_points
from fastrbm.training.progress import Best, Milestone, Progress, RowScores
from fastrbm_kernels.state import AdaptiveState, Parameters, Rule

# Format 2 only adds names that may be absent, so one reader serves both.
VERSION = 2
Json = dict[str, Any]
Tensors = dict[str, Tensor]

# Tensors, as {field: name in the file}.
_PARAMETERS = {"weight": "weight", "visible_bias": "visible_bias", "hidden_bias": "hidden_bias"}
_UNAVERAGED = {"weight": "live.weight", "visible_bias": "live.visible_bias", "hidden_bias": "live.hidden_bias"}
_STATISTICS = {"weight": "weight_average", "visible_bias": "visible_average", "hidden_bias": "hidden_average"}
_GUARD = {"weight": "guard.weight", "visible_bias": "guard.visible_bias", "hidden_bias": "guard.hidden_bias"}
_CHAINS = {"hidden": "chains", "rng": "rng", "data_mean": "data_mean"}
_ROW_SCORES = {"validation": "best.validation_score", "training": "best.training_score"}
_MILESTONE_SCORES = {"validation": "milestone.validation_score", "training": "milestone.training_score"}
_ADAPTIVE_STATE = {
    "hidden_bias": "scaled_hidden_bias",
    "weight_velocity": "weight_velocity",
    "visible_velocity": "visible_velocity",
    "hidden_velocity": "hidden_velocity",
    "visible_mean": "visible_mean",
    "hidden_mean": "hidden_mean",
    "scale": "scale",
}
_RELU_RBM_STATE = {"weight": "weight", "visible_bias": "scaled_visible_bias", **_ADAPTIVE_STATE}
_RELU_LAYER_STATE = {"weight": "scaled_weight", "visible_bias": "visible_bias", **_ADAPTIVE_STATE}

# The order of a rule's list, and of the rows of moments.
_RULE = ("name", "positive_slope", "negative_slope", "linear_output", "constant_step", "target_scale")
_MOMENTS = ("mean", "variance", "rows")

# The entries of "course", as {field of Progress: name in the file}. "best", "milestone" and "l2" stand beside them.
_COURSE = {
    "seed": "seed",
    "batch_size": "batch_size",
    "epochs": "epochs",
    "open_ended": "open_ended",
    "held_fraction": "held_fraction",
    "holding_out": "holding",
    "epoch": "epoch",
    "step": "step",
    "steps_done": "steps_done",
    "steps_per_epoch": "steps_per_epoch",
    "first_step": "first_step",
    "restart_epoch": "hurry_epoch",
    "restart_fraction": "hurry_fraction",
    "fingerprint": "fingerprint",
    "log_sums": "log_sums",
    "history": "history",
    "may_stop_early": "may_stop_early",
    "held_rows_return": "held_rows_return",
    "next_check": "next_check",
    "worse_checks": "worse_checks",
}


def _named(record: object, names: dict[str, str]) -> dict[str, Any]:
    return {} if record is None else {name: getattr(record, field) for field, name in names.items()}


def _fields(entries: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {field: entries[name] for field, name in names.items()}


def _present(entries: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if value is not None}


def _stacked(moments: Moments | None) -> Tensor | None:
    return None if moments is None else torch.stack([getattr(moments, field) for field in _MOMENTS])


def _moments(rows: Tensor | None) -> Moments | None:
    return None if rows is None else Moments(**dict(zip(_MOMENTS, rows, strict=True)))


def _write_adaptive(learner: AdaptiveLearner, state_names: dict[str, str]) -> tuple[Json, dict[str, Any]]:
    facts: Json = {"rule": [getattr(learner.rule, field) for field in _RULE]}
    if learner.state is not None:
        facts["output_spread"] = learner.output_spread
    return facts, {"moments": _stacked(learner.moments), **_named(learner.state, state_names)}


def _read_adaptive(facts: Json, tensors: Tensors, state_names: dict[str, str]) -> dict[str, Any]:
    return {
        "rule": Rule(**dict(zip(_RULE, facts["rule"], strict=True))),
        "state": AdaptiveState(**_fields(tensors, state_names)) if "scale" in tensors else None,
        "moments": _moments(tensors.get("moments")),
        "output_spread": facts.get("output_spread", 1.0),
    }


def _write_relu_layer(learner: ReluLayerLearner) -> tuple[Json, dict[str, Any]]:
    facts, tensors = _write_adaptive(learner, _RELU_LAYER_STATE)
    return facts | {"vector": learner.vector_targets}, tensors | {"target_moments": _stacked(learner.target_moments)}


def _read_relu_layer(facts: Json, tensors: Tensors) -> dict[str, Any]:
    own = {"vector_targets": facts.get("vector"), "target_moments": _moments(tensors.get("target_moments"))}
    return _read_adaptive(facts, tensors, _RELU_LAYER_STATE) | own


def _write_pcd(learner: PcdLearner) -> tuple[Json, dict[str, Any]]:
    facts = {
        "columns": learner.schema and learner.schema.to_dict(),
        "signature": learner.signature,
        "tempering_route": learner.tempering_route,
        "jump_route": learner.jump_route,
        "draws": learner.earlier_draws or None,
    }
    return facts, {
        "moments": _stacked(learner.moments),
        "ladder": learner.ladders,
        **_named(learner.chains, _CHAINS),
        **_named(learner.chains and learner.chains.statistics, _STATISTICS),
        **_named(learner.unaveraged, _UNAVERAGED),
        **_named(learner.guard and learner.guard.best, _GUARD),
        "guard.collapses": learner.guard and learner.guard.collapses,
    }


def _read_pcd(facts: Json, tensors: Tensors) -> dict[str, Any]:
    chains = guard = None
    if "guard.weight" in tensors:
        guard = Guard(Parameters(**_fields(tensors, _GUARD)), collapses=tensors["guard.collapses"])
    if "chains" in tensors:
        chains = Chains(statistics=Parameters(**_fields(tensors, _STATISTICS)), **_fields(tensors, _CHAINS))
    return {
        "moments": _moments(tensors.get("moments")),
        "schema": Schema.from_dict(facts["columns"]) if "columns" in facts else None,
        "chains": chains,
        "unaveraged": Parameters(**_fields(tensors, _UNAVERAGED)) if "live.weight" in tensors else None,
        "guard": guard,
        "ladders": tensors.get("ladder"),
        "tempering_route": facts.get("tempering_route"),
        "jump_route": facts.get("jump_route"),
        "signature": facts.get("signature"),
        "earlier_draws": facts.get("draws", 0),
    }


class _Kind(NamedTuple):
    """How one estimator's learner is stored, beyond the parameters and the route that every learner has."""

    learner: Callable[..., Learner]
    write: Callable[[Any], tuple[Json, dict[str, Any]]]  # to facts and tensors, of which None is left out
    read: Callable[[Json, Tensors], dict[str, Any]]  # to the learner's fields
    best: Sequence[str]  # the names of its `model_tensors` at their best


_KINDS = {
    "ReluRBM": _Kind(
        ReluRbmLearner,
        write=lambda learner: _write_adaptive(learner, _RELU_RBM_STATE),
        read=lambda facts, tensors: _read_adaptive(facts, tensors, _RELU_RBM_STATE),
        best=("best.weight", "best.scaled_visible_bias", "best.scaled_hidden_bias", "best.hidden_mean"),
    ),
    "ReluLayer": _Kind(
        ReluLayerLearner, _write_relu_layer, _read_relu_layer, best=("best.scaled_weight", "best.scaled_hidden_bias")
    ),
    "BernoulliRBM": _Kind(
        PcdLearner, _write_pcd, _read_pcd, best=("best.weight", "best.visible_bias", "best.hidden_bias")
    ),
}
_KINDS["RBM"] = _KINDS["BernoulliRBM"]
_STACK = "DeepBeliefNetwork"


def _write_layer(kind: _Kind, learner: Learner, progress: Progress | None) -> tuple[Json, Tensors]:
    facts, tensors = kind.write(learner)
    facts["route"] = learner.route
    tensors |= _named(learner.parameters, _PARAMETERS)
    course: Json | None = None
    if progress is not None:
        facts["diagnostics"] = progress.diagnostics or None
        course = _named(progress, _COURSE) | {"best": {}}
        if progress.automatic_l2:
            course["l2"] = progress.automatic_l2
        if milestone := progress.milestone:
            course["milestone"] = milestone.epoch
            tensors |= _named(milestone.row_scores, _MILESTONE_SCORES)
        if best := progress.best:
            course["best"] = {"epoch": best.epoch, "fraction": best.fraction, "score": best.score}
            tensors |= dict(zip(kind.best, best.model_tensors, strict=True)) | _named(best.row_scores, _ROW_SCORES)
    return {"facts": _present(facts), "course": course}, _present(tensors)


def _read_layer(kind: _Kind, state: Json, tensors: Tensors) -> tuple[Learner, Progress | None]:
    facts, course = state["facts"], state["course"]
    parameters = Parameters(**_fields(tensors, _PARAMETERS))
    learner = kind.learner(parameters, route=facts.get("route"), **kind.read(facts, tensors))
    if course is None:
        return learner, None
    progress = Progress(diagnostics=facts.get("diagnostics", {}), **_fields(course, _COURSE))
    progress.automatic_l2 = course.get("l2", 0.0)
    if "milestone" in course:
        progress.milestone = Milestone(course["milestone"], RowScores(**_fields(tensors, _MILESTONE_SCORES)))
    if best := course["best"]:
        progress.best = Best(
            epoch=best["epoch"],
            fraction=best["fraction"],
            score=best["score"],
            model_tensors=[tensors[name] for name in kind.best],
            row_scores=RowScores(**_fields(tensors, _ROW_SCORES)),
        )
    return learner, progress


def describe(model: SavedModel, tensors: Tensors, prefix: str = "") -> Json:
    """The model as JSON. Its tensors are added to `tensors`, under names that start with `prefix`."""

    def setting(name: str, value: Any) -> Any:
        if isinstance(value, SavedModel):
            return {"estimator": describe(value, tensors, f"{prefix}{name}/")}
        if isinstance(value, list):
            return [setting(f"{name}.{index}", item) for index, item in enumerate(value)]
        if isinstance(value, Mapping):  # as pairs, since a key may be a number
            return {
                "pairs": [[key.item() if isinstance(key, np.generic) else key, item] for key, item in value.items()]
            }
        if callable(value):
            points = schedule_points(model.progress)
            table = np.array([points, [float(value(point)) for point in points.tolist()]])
            tensors[f"{prefix}{name}/table"] = torch.from_numpy(table)
            return {"schedule": f"{prefix}{name}/table"}
        return value

    settings = {name: setting(name, value) for name, value in model.settings.items()}
    description: Json = {"class": model.kind, "settings": settings, "preprocessing": model.preprocessing, "state": None}
    if model.features is None:
        return description
    own: Tensors = {}
    if model.learner is None:
        state = {"layers": [describe(layer, own, f"layer{index}/") for index, layer in enumerate(model.layers)]}
    else:
        state, own = _write_layer(_KINDS[model.kind], model.learner, model.progress)
    tensors.update({prefix + name: tensor for name, tensor in own.items()})
    return description | {"state": state, "features": model.features, "feature_names": model.feature_names}


def rebuild(description: Json, tensors: Tensors, prefix: str = "") -> SavedModel:
    def setting(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [setting(f"{name}.{index}", item) for index, item in enumerate(value)]
        if isinstance(value, dict) and "pairs" in value:
            return dict(value["pairs"])
        if isinstance(value, dict) and "schedule" in value:
            return Tabulated(*tensors[value["schedule"]].numpy())
        return rebuild(value["estimator"], tensors, f"{prefix}{name}/") if isinstance(value, dict) else value

    kind, state = description["class"], description["state"]
    if kind not in (*_KINDS, _STACK):
        raise ValueError(f"The file holds a {kind!r}, which this version of fastrbm does not have.")
    settings = {name: setting(name, value) for name, value in description["settings"].items()}
    model = SavedModel(kind, settings, description["preprocessing"])
    if state is None:
        return model
    model.features = description["features"]
    model.feature_names = description["feature_names"]
    own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    if kind == _STACK:
        model.layers = [rebuild(layer, own, f"layer{index}/") for index, layer in enumerate(state["layers"])]
    else:
        model.learner, model.progress = _read_layer(_KINDS[kind], state, own)
    return model
