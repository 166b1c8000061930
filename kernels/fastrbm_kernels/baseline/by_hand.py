"""The steps as a skilled user would write them for torch.compile: in place, with operands in the type of `x`.

They have it easier than fastrbm: they gather no shuffled rows, keep no log, and neither centre nor average PCD.
"""

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu, pad

LEAK, RATE = 0.01, 0.002


def stable_step(x: Tensor, w: Tensor, bv: Tensor, bh: Tensor, *state: Tensor) -> None:
    *velocities, mx, my = state
    rows, low, operand = len(x), x.dtype, w.to(x.dtype)
    y = leaky_relu((x - mx).to(low) @ operand + bh, LEAK)
    yc = (y - my).to(low)
    again = leaky_relu(yc @ operand.T + bv, LEAK)
    xc = (again - mx).to(low)
    dv, dh = again - x, leaky_relu(xc @ operand + bh, LEAK) - y
    g, gv, gh = (xc.T @ dh.to(low) + dv.to(low).T @ yc) / rows, dv.mean(0), dh.mean(0)
    length = g.float().square().sum()
    effect = (xc @ g + 16 * gh).square().sum() + (yc @ g.T + 16 * gv).square().sum()
    step = (rows / 2 * (length + 16 * (gv.square().sum() + gh.square().sum())) / effect).minimum(length.rsqrt() / 4)
    momentum = min(0.9, rows / (rows + 16))
    for value, velocity, move in zip(
        (w, bv, bh), velocities, (step * g.float(), 16 * step * gv, 16 * step * gh), strict=True
    ):
        value -= move if rows == 1 else move + momentum * velocity.mul_(momentum).add_(move)
    shift = yc.float().sum(0) / (rows + 64)
    my += shift
    bv += (w * shift).sum(1)


def published_step(x: Tensor, w: Tensor, bv: Tensor, bh: Tensor) -> None:
    def side(inputs: Tensor, sums: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        delta = torch.where(sums >= 0, 1.0, LEAK) * (leaky_relu(sums, LEAK) - target)
        gradient, total, q = inputs.T @ delta.to(x.dtype), delta.sum(0), torch.where(target >= 0, 1.0, LEAK)
        effect = q * (inputs @ gradient + total)
        step = (effect * (q * sums - target)).sum() / effect.square().sum()
        return step * gradient.float(), step * total

    operand = w.to(x.dtype)
    y = leaky_relu(x @ operand + bh, LEAK).to(x.dtype)
    down = y @ operand.T + bv
    again = leaky_relu(down, LEAK).to(x.dtype)
    (up_move, hidden_move), (down_move, visible_move) = side(again, again @ operand + bh, y), side(y, down, x)
    w -= up_move + down_move.T
    bv -= visible_move
    bh -= hidden_move


def _draw(logits: Tensor, like: Tensor) -> Tensor:
    return (torch.rand_like(logits) < logits.sigmoid()).to(like.dtype)


def sweep(v: Tensor, operand: Tensor, bv: Tensor, bh: Tensor) -> None:
    v.copy_(_draw(_draw(v @ operand + bh, v) @ operand.T + bv, v))


def potts_sweep(codes: Tensor, operand: Tensor, bv: Tensor, bh: Tensor) -> None:
    """`bv` is (sites, letters). `operand` has a row for each of its entries, and may have more as padding."""
    v = (codes[..., None] == torch.arange(bv.shape[1], device=codes.device)).flatten(1).to(operand.dtype)
    h = _draw(pad(v, (0, len(operand) - bv.numel())) @ operand + bh, v)
    logits = (h @ operand.T)[:, : bv.numel()].unflatten(1, bv.shape) + bv
    codes.copy_((logits - (-torch.rand_like(logits).log()).log()).argmax(2))


def pcd_update(x: Tensor, w: Tensor, bv: Tensor, bh: Tensor, h: Tensor) -> None:
    operand = w.to(x.dtype)
    mu, v = (x @ operand + bh).sigmoid().to(x.dtype), _draw(h @ operand.T + bv, x)
    logits = v @ operand + bh
    p = logits.sigmoid().to(x.dtype)
    h.copy_(_draw(logits, x))
    w += RATE / len(x) * (x.T @ mu - v.T @ p)
    bv += RATE * (x - v).float().mean(0)
    bh += RATE * (mu - p).float().mean(0)
