"""Scores during training, the best parameters so far, and what to do about overfitting."""

import math
from typing import NamedTuple

from fastrbm.data.training_set import TrainingSet
from fastrbm.learners.learner import Learner, Run, Stepper
from fastrbm.training.progress import Best, Milestone, Progress, RowScores

# Scores cost a few steps each, so they are at least this far apart, unless a run has few epochs.
CHECK_STEPS = 64
CHECK_GROWTH = 1.04
FEWEST_CHECKS = 12
PATIENCE = 4
# Rows held out by default join the training at this fraction of it, if overfitting has not ended it sooner.
RETURN_FRACTION = 0.6
# A fit that stops early still settles for this many steps.
SETTLING_STEPS = 1000
# The score is blind to the modes' shares, so settled parameters are kept if they are within this share of the best.
WORTH_OF_SETTLING = 0.02
# The fraction of training at which a model is first scored closely, and how many usual scores' time that may take.
FIRST_MILESTONE, MILESTONE_CARE = 0.1, 8
# A model is learning its rows by heart if validation rows get less than this share of their gain.
LEAST_CARRIED_OVER = 0.25


class Check(NamedTuple):
    figures: dict[str, float]
    row_scores: RowScores | None  # if there are validation rows
    overfitted: bool


def is_due(progress: Progress, epochs_done: int, steps_done: int) -> bool:
    if progress.open_ended:
        return steps_done >= progress.next_check
    by_epoch = epochs_done == progress.epochs or epochs_done % math.ceil(progress.epochs / FEWEST_CHECKS) == 0
    return by_epoch or steps_done >= progress.next_check


def _gains(latest: RowScores, earlier: RowScores) -> tuple[float, float, float]:
    """On validation rows and on training rows, and the standard error of the difference."""
    held, trained = latest.validation - earlier.validation, latest.training - earlier.training
    noise = math.sqrt(sum(float(change.var(correction=0)) / len(change) for change in (held, trained)))
    return float(held.mean()), float(trained.mean()), noise


def _overfitted(latest: RowScores, best: Best, least_fall: float = 0.01) -> bool:
    """Whether validation has fallen since its best while training has risen, by more than the rows' noise explains."""
    held, trained, noise = _gains(latest, best.row_scores)
    return trained > 0 and -held > least_fall * abs(best.score) and trained - held > 4 * noise


def _row_scores(learner: Learner, data: TrainingSet, progress: Progress, care: int = 1) -> RowScores | None:
    if (held_rows := data.validation_rows(progress)) is None:
        return None
    return RowScores(
        validation=learner.row_scores(held_rows, data.rows, care),
        training=learner.row_scores(data.scored_rows(progress), data.rows, care),
    )


def _memorised_since_milestone(learner: Learner, data: TrainingSet, progress: Progress) -> float | None:
    """Each time that training has doubled in length: the gap to new rows, if hardly any gain carried over to them."""
    earlier = progress.milestone
    if progress.epoch < (2 * earlier.epoch if earlier else FIRST_MILESTONE * progress.epochs):
        return None
    latest = _row_scores(learner, data, progress, MILESTONE_CARE)
    assert latest is not None
    progress.milestone = Milestone(progress.epoch, latest)
    if earlier is None:
        return None
    held, trained, noise = data.ranks.gather(_gains(latest, earlier.row_scores))[0]
    if trained > 0 and held < LEAST_CARRIED_OVER * trained and trained - held > 2 * noise:
        return (trained - held) * progress.epoch / (progress.epoch - earlier.epoch)
    return None


def check(learner: Learner, data: TrainingSet, progress: Progress) -> Check:
    figures, overfitted = {}, False
    if (row_scores := _row_scores(learner, data, progress)) is not None:
        figures["validation_score"] = float(row_scores.validation.mean())
        figures["training_score"] = float(row_scores.training.mean())
        overfitted = progress.best is not None and _overfitted(row_scores, progress.best)
    figures |= learner.figures(Run(data, progress), figures.get("training_score"))
    progress.next_check = max(progress.steps_done + CHECK_STEPS, int(progress.steps_done * CHECK_GROWTH))
    # All ranks must take the same decisions.
    figures, overfitted = data.ranks.gather((figures, overfitted))[0]
    return Check(figures, row_scores, overfitted)


def _finish_quickly_from(best: Best, learner: Learner, progress: Progress, settling_share: float) -> None:
    learner.restore(best.model_tensors)
    epochs, fraction = max(best.epoch // 3, 2), best.fraction
    if settling_share:  # it keeps its length, as far as it needs to, while the rest is cut short
        settling = math.ceil(min(SETTLING_STEPS / progress.steps_per_epoch, settling_share * progress.epochs))
        epochs += settling
        fraction = max(fraction, 1 - settling_share * epochs / settling)
    progress.restart_epoch = progress.epoch
    progress.restart_fraction = fraction
    progress.epochs = min(progress.epochs, progress.epoch + epochs)
    progress.may_stop_early = False


def act_on(latest: Check, learner: Learner, data: TrainingSet, progress: Progress, stepper: Stepper) -> None:
    """Called after the epoch's figures are recorded."""
    if latest.row_scores is None:
        return
    score, settling_share = latest.figures["validation_score"], stepper.settling_share
    fraction = 1.0 if progress.finished else float(progress.fractions(progress.epoch, step=0, steps=1)[0])
    progress.worse_checks = progress.worse_checks + 1 if latest.overfitted else 0
    if progress.best is None or score >= progress.best.score:
        copies = [tensor.clone() for tensor in learner.model_tensors()]
        progress.best = Best(progress.epoch, fraction, score, copies, latest.row_scores)
    stop = progress.worse_checks >= PATIENCE and progress.epoch >= 1.25 * progress.best.epoch

    if stepper.can_resist_memorising and not progress.finished:
        memorised = _memorised_since_milestone(learner, data, progress)
        # Going back to an early best leaves a model undertrained, so by default a prior gets its chance first.
        if memorised is None and stop and progress.held_rows_return:
            held, trained, _ = data.ranks.gather(_gains(latest.row_scores, progress.best.row_scores))[0]
            memorised = trained - held
        if memorised is not None:
            stepper.resist_memorising(memorised)
    if progress.automatic_l2 and progress.held_rows_return:
        # There is one look, before the last stretch of training widens any gap that the prior has left.
        stop = False
        if fraction >= RETURN_FRACTION:
            stop = data.ranks.gather(_overfitted(latest.row_scores, progress.best, least_fall=0))[0]

    if stop and progress.may_stop_early and not progress.finished:
        _finish_quickly_from(progress.best, learner, progress, settling_share)
    if progress.held_rows_return and (stop or fraction >= RETURN_FRACTION):
        progress.holding_out = progress.held_rows_return = False
        progress.best = progress.milestone = None
    elif progress.finished:
        if score < progress.best.score - bool(settling_share) * WORTH_OF_SETTLING * abs(progress.best.score):
            learner.restore(progress.best.model_tensors)
        progress.best = progress.milestone = None
