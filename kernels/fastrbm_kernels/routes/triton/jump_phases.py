"""The phases of a round of jumps, other than the scouts' sweeps."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastrbm_kernels.routes.triton.products import project, projection
from fastrbm_kernels.routes.triton.sampling import Stream, uniforms
from fastrbm_kernels.routes.triton.schedule import from_the_end
from fastrbm_kernels.routes.triton.tiles import (
    RUN,
    STRIP_ROWS,
    Matrix,
    column_sums,
    load_run,
    load_strip,
    locate_tile,
    store_part,
    store_run,
    store_tile,
    tile_corner,
    tile_count,
    trimmed,
)
from fastrbm_kernels.state import Parameters


class Workspace(NamedTuple):
    """An anchor's fields are its hidden sums less the bias. They are kept as two operands, which add up to fp32."""

    weight: Matrix
    anchors: Matrix
    scouts: Matrix  # the last of the anchors
    scout_states: Matrix
    high_fields: Matrix
    low_fields: Matrix
    normalisers: Matrix  # of each anchor, in a part for each tile of units
    states: Matrix  # the chains' own, then those proposed
    proposed: Matrix
    tests: tl.tensor  # each chain's log of a uniform
    visible_terms: Matrix  # of each state, in parts
    likeness: Matrix  # each state times each anchor's fields


@triton.jit
def _log_normalisers(sums: tl.tensor, rows: int, units: int, row: int, col: int) -> tl.tensor:
    softplus = tl.maximum(sums, 0.0) + tl.log(1 + tl.exp(-tl.abs(sums)))
    return tl.sum(trimmed(softplus, rows, units, row, col), 1)


@triton.jit
def toss_coins(states: Matrix, stream: Stream, S: tl.constexpr) -> None:
    tiles = tile_count(states.height, states.width, S.tile_rows, S.tile_units)
    for tile in tl.range(from_the_end(), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, states.width, S.tile_rows, S.tile_units)
        drawn = tl.where(uniforms(stream, row, col, S.tile_rows, S.tile_units) < 0.5, 1.0, 0.0)
        store_tile(states, row, col, trimmed(drawn, states.height, S.hidden, row, col))


@triton.jit
def anchor_fields(model: Parameters, work: Workspace, S: tl.constexpr) -> None:
    anchors = work.anchors.height
    factors = projection(work.anchors, work.weight, S, DOWN=False)
    tiles = tile_count(anchors, S.padded_hidden, S.tile_rows, S.tile_units)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, S.padded_hidden, S.tile_rows, S.tile_units)
        fields = project(factors, row, col, S, DOWN=False)
        high = fields.to(work.high_fields.start.dtype.element_ty)
        store_tile(work.high_fields, row, col, high)
        store_tile(work.low_fields, row, col, fields - high.to(tl.float32))
        sums = fields + load_run(model.hidden_bias, S.hidden, col, S.tile_units)[None, :]
        store_part(work.normalisers, col // S.tile_units, row, _log_normalisers(sums, anchors, S.hidden, row, col))


@triton.jit
def propose(model: Parameters, work: Workspace, stream: Stream, S: tl.constexpr) -> None:
    chains, anchors = work.proposed.height, work.anchors.height
    following = Stream(stream.seed, stream.draw + 1, stream.first_chain)
    tiles = tile_count(chains, S.padded_hidden, S.tile_rows, S.tile_units)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, S.padded_hidden, S.tile_rows, S.tile_units)
        choice, test = tl.split(uniforms(stream, row, 0, S.tile_rows, 2))
        if col == 0:
            store_run(work.tests, chains, row, tl.log(test))
        chosen = tl.minimum((choice * anchors).to(tl.int32), anchors - 1).to(tl.int64)
        units = col + tl.arange(0, S.tile_units)[None, :]
        places, inside = chosen[:, None] * S.padded_hidden + units, units < S.padded_hidden
        sums = tl.load(work.high_fields.start + places, inside, 0).to(tl.float32)
        sums += tl.load(work.low_fields.start + places, inside, 0).to(tl.float32)
        sums += load_run(model.hidden_bias, S.hidden, col, S.tile_units)[None, :]
        drawn = tl.where(uniforms(following, row, col, S.tile_rows, S.tile_units) < tl.sigmoid(sums), 1.0, 0.0)
        store_tile(work.proposed, row, col, trimmed(drawn, chains, S.hidden, row, col))


@triton.jit
def weigh(model: Parameters, work: Workspace, S: tl.constexpr) -> None:
    """Each state under the model, and under each anchor."""
    states = work.states.height
    factors = projection(work.states, work.weight, S, DOWN=True)
    tiles = tile_count(states, S.padded_visible, S.tile_rows, S.tile_units)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, S.padded_visible, S.tile_rows, S.tile_units)
        sums = project(factors, row, col, S, DOWN=True)
        sums += load_run(model.visible_bias, S.visible, col, S.tile_units)[None, :]
        store_part(work.visible_terms, col // S.tile_units, row, _log_normalisers(sums, states, S.visible, row, col))
    high = projection(work.states, work.high_fields, S, DOWN=True)
    low = projection(work.states, work.low_fields, S, DOWN=True)
    tiles = tile_count(states, work.likeness.width, S.tile_rows, S.tile_units)
    for tile in tl.range(from_the_end(), tiles, tl.num_programs(0), disable_licm=True):
        row, col = tile_corner(tile, work.likeness.width, S.tile_rows, S.tile_units)
        likeness = project(high, row, col, S, DOWN=True) + project(low, row, col, S, DOWN=True)
        store_tile(work.likeness, row, col, likeness)


@triton.jit
def _log_importance(work: Workspace, row: int) -> tl.tensor:
    """For a strip of states, the log of the model's weight over the proposal's. The hidden bias cancels."""
    largest = tl.full((STRIP_ROWS,), -float("inf"), tl.float32)
    total = tl.zeros((STRIP_ROWS,), tl.float32)
    for col in tl.range(0, work.likeness.width, RUN, disable_licm=True):
        terms = load_strip(work.likeness, row, col) - column_sums(work.normalisers, col, RUN)[None, :]
        terms = tl.where(col + tl.arange(0, RUN)[None, :] < work.likeness.width, terms, -float("inf"))
        larger = tl.maximum(largest, tl.max(terms, 1))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(terms - larger[:, None]), 1)
        largest = larger
    return column_sums(work.visible_terms, row, STRIP_ROWS) - largest - tl.log(total)


@triton.jit
def accept(work: Workspace, hidden: Matrix, accepted: tl.tensor) -> None:
    chains = hidden.height
    for row in tl.range(tl.program_id(0) * STRIP_ROWS, chains, tl.num_programs(0) * STRIP_ROWS, disable_licm=True):
        gain = _log_importance(work, chains + row) - _log_importance(work, row)
        takes = load_run(work.tests, chains, row, STRIP_ROWS) < gain
        store_run(accepted, chains, row, takes)
        for col in tl.range(0, hidden.width, RUN, disable_licm=True):
            addresses, inside = locate_tile(hidden, row, col, STRIP_ROWS, RUN)
            tl.store(addresses, load_strip(work.proposed, row, col), inside & takes[:, None])
