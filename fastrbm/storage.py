"""Model files: safetensors, with a versioned JSON description and a checksum. Nothing is pickled."""

import json
import os
import secrets
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

import fastrbm

FORMAT_VERSION = 1
_CLASSES = ("ReluRBM", "BernoulliRBM", "ReluLayer", "DeepBeliefNetwork")
_MOST_SCHEDULE_POINTS = 2**22


@dataclass(frozen=True, eq=False)
class Tabulated:
    """A schedule function as it comes back from a file: its value at each fraction that the run can still reach."""

    fractions: np.ndarray
    values: np.ndarray

    def __call__(self, fraction: float) -> float:
        return float(np.interp(fraction, self.fractions, self.values))


class Saved:
    """An estimator that can be written to a model file."""

    # How the command line turned a file's columns into this model's input: files.Preprocessing, as a dict.
    preprocessing: dict[str, Any] | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, with all that resuming needs, as one safetensors file. The write is atomic."""
        check_is_fitted(self)
        _write(self, path)

    def _pack(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        raise NotImplementedError

    def _unpack(self, state: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        raise NotImplementedError


def _schedule_points(estimator: Any) -> np.ndarray:
    """A function cannot be stored without pickling it, so it is tabulated at the steps that are left."""
    course, points = getattr(estimator, "_course", None), [np.arange(4096) / 4096]
    if course is not None and course.last_step - course.steps_done <= _MOST_SCHEDULE_POINTS:
        points += [course.fractions(epoch, 0, course.steps_per_epoch) for epoch in range(course.epoch, course.epochs)]
    return np.unique(np.concatenate(points))


def describe(estimator: Any, tensors: dict[str, Tensor], prefix: str = "") -> dict[str, Any]:
    """An estimator as JSON, with its tensors added to `tensors`."""

    def setting(name: str, value: Any) -> Any:
        if isinstance(value, Saved):
            return {"estimator": describe(value, tensors, f"{prefix}{name}/")}
        if isinstance(value, (list, tuple, range, np.ndarray)):
            return [setting(f"{name}.{index}", item) for index, item in enumerate(value)]
        if callable(value):
            points = _schedule_points(estimator)
            table = np.array([points, [float(value(point)) for point in points.tolist()]])
            tensors[f"{prefix}{name}/table"] = torch.from_numpy(table)
            return {"schedule": f"{prefix}{name}/table"}
        if isinstance(value, (np.random.RandomState, np.random.Generator)):
            return None  # the seed drawn from it is in the course
        return value.item() if isinstance(value, np.generic) else value

    settings = {
        name: setting(name, value) for name, value in estimator.get_params(deep=False).items() if name != "device"
    }
    name = next(kind.__name__ for kind in type(estimator).__mro__ if kind.__name__ in _CLASSES)
    description = {"class": name, "settings": settings, "preprocessing": estimator.preprocessing, "state": None}
    if estimator.__sklearn_is_fitted__():
        description["state"], own = estimator._pack()
        description["features"] = estimator.n_features_in_
        description["feature_names"] = list(getattr(estimator, "feature_names_in_", []))
        tensors.update({prefix + name: tensor for name, tensor in own.items()})
    return description


def rebuild(description: dict[str, Any], tensors: dict[str, Tensor], device: Any, prefix: str = "") -> Any:
    def setting(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [setting(f"{name}.{index}", item) for index, item in enumerate(value)]
        if isinstance(value, dict) and "schedule" in value:
            return Tabulated(*tensors[value["schedule"]].numpy())
        return rebuild(value["estimator"], tensors, device, f"{prefix}{name}/") if isinstance(value, dict) else value

    if description["class"] not in _CLASSES:
        raise ValueError(f"The file holds a {description['class']!r}, which this version of fastrbm does not have.")
    settings = {name: setting(name, value) for name, value in description["settings"].items()}
    estimator = getattr(fastrbm, description["class"])(**settings, device=device)
    if description["preprocessing"] is not None:
        estimator.preprocessing = description["preprocessing"]
    if description["state"] is not None:
        own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        estimator._unpack(description["state"], own)
        estimator.n_features_in_ = description["features"]
        if description["feature_names"]:
            estimator.feature_names_in_ = np.array(description["feature_names"], dtype=object)
    return estimator


def _checksum(description: str, tensors: dict[str, Tensor]) -> str:
    checksum = zlib.crc32(description.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.numpy().data, checksum)
    return str(checksum)


def check_writable(path: str | os.PathLike[str]) -> None:
    """So that a long run does not find out at its end."""
    target = Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise OSError(f"Cannot write to {path}: name a file in a folder that exists and is writable.")


def _write(estimator: Saved, path: str | os.PathLike[str]) -> None:
    """Writes beside the target and renames, so that a crash or a full disk leaves the previous file whole."""
    check_writable(path)
    tensors: dict[str, Tensor] = {}
    description = json.dumps(describe(estimator, tensors))
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {"format": "fastrbm", "format_version": str(FORMAT_VERSION), "checksum": _checksum(description, tensors)}
    # The description is a tensor since a long history would pass the format's limit on its header.
    tensors["description"] = torch.frombuffer(bytearray(description.encode()), dtype=torch.uint8)
    target = Path(path).resolve()
    temporary = target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}.tmp")
    try:
        with open(temporary, "xb") as file:
            file.write(safetensors.torch.save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], device: str | torch.device = "auto") -> Any:
    """The estimator in a file written by `save`, or in a checkpoint."""
    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no model file at {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (it is no dict)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a fastrbm model file ({error}).") from None
    if metadata.get("format") != "fastrbm" or "description" not in tensors:
        raise ValueError(f"{path} is not a fastrbm model file, or is damaged. For bare weights, use from_parameters.")
    if metadata.get("format_version") != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} has format version {metadata.get('format_version')}, newer than the {FORMAT_VERSION} that fastrbm "
            f"{fastrbm.__version__} reads. Upgrade fastrbm."
        )
    description = tensors.pop("description").numpy().tobytes().decode(errors="replace")
    if metadata.get("checksum") != _checksum(description, tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum. Restore it from a copy.")
    return rebuild(json.loads(description), tensors, device)
