"""Products on the tensor cores, and the padded 16-bit operands that they need."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrbm_kernels.job import Job

_ALIGNMENT = 8


def padded_width(units: int) -> int:
    return -(-units // _ALIGNMENT) * _ALIGNMENT


def padded(tensor: Tensor) -> Tensor:
    """With zeros after its last axis: itself if it needs none. Padded units have no weights, so they reach nothing."""
    missing = -tensor.shape[-1] % _ALIGNMENT
    return pad(tensor, (0, missing)) if missing else tensor


def write_back(tensor: Tensor, padded_tensor: Tensor) -> None:
    if padded_tensor is not tensor:
        tensor.copy_(padded_tensor[..., : tensor.shape[-1]])


def blank_operand(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.new_zeros([padded_width(units) for units in weight.shape], dtype=dtype)


def stage(weight: Tensor, operand: Tensor) -> Tensor:
    """Rounds the weight into a blank or earlier operand."""
    operand[: weight.shape[0], : weight.shape[1]].copy_(weight)
    return operand


def operand_type(job: Job, preferred: torch.dtype) -> torch.dtype:
    """fp32 where the job needs it, or where the card's tensor cores lack the preferred type."""
    assert job.card is not None
    least_capability = {torch.float16: 70, torch.bfloat16: 80}[preferred]
    return torch.float32 if job.needs_fp32 or job.card.capability < least_capability else preferred


def product(left: Tensor, right: Tensor) -> Tensor:
    """In fp32, whatever the operands' type."""
    if left.dtype == torch.float32:
        return torch.mm(left, right)
    return torch.mm(left, right, out_dtype=torch.float32)


def scalars(like: Tensor, *values: float) -> list[Tensor]:
    """Filled on the device, since a copy from the host would wait. As tensors, new values compile nothing anew."""
    return [torch.full((), value, dtype=torch.float32, device=like.device) for value in values]
