"""How the CUDA kernels spread a model over a card."""

from dataclasses import replace

from cuda_emulator import CARDS
from hypothesis import given, settings
from hypothesis.strategies import booleans, integers, sampled_from

from fastrbm_kernels.job import Card
from fastrbm_kernels.routes.cuda.layouts import plan_resident, plan_sequential
from fastrbm_kernels.routes.cuda.tiling import plan_tiling

cards, units = sampled_from(list(CARDS.values())), integers(1, 3000)


@settings(max_examples=300)
@given(units, units, cards)
def test_a_sequential_layout_covers_the_model_within_the_card(visible: int, hidden: int, card: Card) -> None:
    if layout := plan_sequential(visible, hidden, card):
        assert layout.rows * layout.threads >= visible and layout.blocks * layout.columns >= hidden
        assert layout.threads % 32 == 0 and layout.threads <= 256 and layout.shared_bytes <= card.shared_memory
        assert layout.blocks <= {80: 1, 89: 1, 90: 16, 100: 16, 120: 8}[card.capability]
    else:
        assert visible > 3072 or hidden > 6


@settings(max_examples=300)
@given(integers(0, 10**6), units, units, cards)
def test_a_resident_grid_runs_at_once_and_one_build_serves_all_chain_counts(
    chains: int, visible: int, hidden: int, card: Card
) -> None:
    layout, single = plan_resident(chains, visible, hidden, card), plan_resident(1, visible, hidden, card)
    assert (layout is None) == (single is None)
    if layout and single:
        assert 1 <= layout.teams * layout.members <= card.multiprocessors
        assert 1 <= layout.crews <= layout.threads // 32 and layout.shared_bytes <= card.shared_memory
        assert layout.threads == single.threads


@settings(max_examples=300)
@given(integers(1, 4096), units, units, cards, integers(1, 170), sampled_from([16, 32]), booleans())
def test_a_tiling_covers_the_model_and_the_rows_within_the_card(
    rows: int, visible: int, hidden: int, card: Card, multiprocessors: int, chunk_rows: int, keep_inputs: bool
) -> None:
    card = replace(card, multiprocessors=multiprocessors)
    tiling = plan_tiling(rows, visible, hidden, card, chunk_rows=chunk_rows, keep_inputs=keep_inputs)
    if tiling is None:
        assert max(visible, hidden) > 64
        return
    assert tiling.blocks <= multiprocessors and tiling.shared_bytes <= card.shared_memory
    assert 16 * tiling.row_tiles >= rows and tiling.row_tiles % tiling.chunk_tiles == 0
    assert not tiling.keeps_inputs or (keep_inputs and tiling.teams * chunk_rows >= rows)
    for layer, count in ((tiling.visible, visible), (tiling.hidden, hidden)):
        assert 16 * tiling.members * layer.slice_tiles >= count and 16 * layer.shards * layer.shard_tiles >= count


def test_what_does_not_fit_has_no_plan() -> None:
    partition = Card(90, 16, 232448)
    assert plan_sequential(784, 512, CARDS[90]) and plan_sequential(784, 256, partition)
    assert plan_sequential(784, 513, CARDS[90]) is None and plan_sequential(784, 257, partition) is None
    assert plan_sequential(784, 500, CARDS[80]) is None
    assert plan_resident(1, 2560, 10, CARDS[90]) and plan_resident(1, 2561, 10, CARDS[90]) is None
    assert plan_resident(1, 2048, 2048, partition) is None
    assert plan_tiling(128, 784, 500, partition, chunk_rows=16) is None


def test_the_usual_models_fit_every_card() -> None:
    for card in CARDS.values():
        assert plan_tiling(128, 784, 500, card, chunk_rows=16)
    for multiprocessors in range(24, 129):
        assert plan_tiling(128, 784, 256, Card(89, multiprocessors, 101376), chunk_rows=16)
