"""The file around a model: its version and its checksum."""

import json
import os
import zlib
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

import fastrbm
from fastrbm.runtime.writing import replacing
from fastrbm.storage import layout
from fastrbm.storage.saved import SavedModel

FilePath = str | os.PathLike[str]


def _checksum(description: str, tensors: dict[str, Tensor]) -> str:
    checksum = zlib.crc32(description.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.numpy().data, checksum)
    return str(checksum)


def check_writable(path: FilePath) -> None:
    """So that a long run does not find out at its end."""
    target = Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise OSError(f"Cannot write to {path}: name a file in a folder that exists and is writable.")


def write(model: SavedModel, path: FilePath) -> None:
    check_writable(path)
    tensors: dict[str, Tensor] = {}
    description = json.dumps(layout.describe(model, tensors))
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {
        "format": "fastrbm",
        "format_version": str(layout.VERSION),
        "checksum": _checksum(description, tensors),
    }
    # The description is a tensor since a long history would pass the format's limit on its header.
    tensors["description"] = torch.frombuffer(bytearray(description.encode()), dtype=torch.uint8)
    with replacing(path) as file:
        file.write(safetensors.torch.save(tensors, metadata))


def read(path: FilePath) -> SavedModel:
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
    if (version := metadata.get("format_version")) not in [str(known + 1) for known in range(layout.VERSION)]:
        raise ValueError(
            f"{path} has format version {version}, newer than the {layout.VERSION} that fastrbm "
            f"{fastrbm.__version__} reads. Upgrade fastrbm."
        )
    description = tensors.pop("description").numpy().tobytes().decode(errors="replace")
    if metadata.get("checksum") != _checksum(description, tensors):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum. Restore it from a copy.")
    return layout.rebuild(json.loads(description), tensors)
