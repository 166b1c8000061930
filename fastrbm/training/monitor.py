"""Scores during training, the best parameters so far, and what to do about overfitting."""

import math
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from fastrbm.training.course import Course
from fastrbm.training.job import Job

if TYPE_CHECKING:
    from fastrbm.training.trainable import Trainable

BEST = "best."
# Scores cost a few steps each, so they are at least this far apart, unless a run has few epochs.
CHECK_STEPS, CHECK_GROWTH, FEWEST_CHECKS = 64, 1.04, 12
PATIENCE = 4
# Rows held out by default join the training at this fraction of it, if overfitting has not ended it sooner.
RETURN_FRACTION = 0.6


class Check(NamedTuple):
    figures: dict[str, float]
    row_scores: dict[str, Tensor]  # of the validation and the training rows, if there is validation
    overfitted: bool


def is_due(course: Course, epochs_done: int, steps_done: int) -> bool:
    if course.open_ended:
        return steps_done >= course.next_check
    by_epoch = epochs_done == course.epochs or epochs_done % math.ceil(course.epochs / FEWEST_CHECKS) == 0
    return by_epoch or steps_done >= course.next_check


def restore_best(model: "Trainable") -> None:
    for name in model._kept:
        model._tensors[name].copy_(model._tensors[BEST + name])
    model._restart_from_kept()


def forget_best(model: "Trainable", course: Course) -> None:
    course.best = {}
    model._tensors = {name: tensor for name, tensor in model._tensors.items() if not name.startswith(BEST)}


def _overfitted(model: "Trainable", course: Course, row_scores: dict[str, Tensor]) -> bool:
    """Whether validation has fallen since its best while training has risen, by more than the rows' noise explains."""
    if not course.best or not row_scores:
        return False
    held, trained = (scores - model._tensors[BEST + name] for name, scores in row_scores.items())
    loss, gain = -float(held.mean()), float(trained.mean())
    noise = math.sqrt(sum(float(change.var(correction=0)) / len(change) for change in (held, trained)))
    return gain > 0 and loss > 0.01 * abs(course.best["score"]) and loss + gain > 4 * noise


def check(model: "Trainable", job: Job, course: Course) -> Check:
    validation, row_scores = job.validation_rows(course), {}
    if validation is not None:
        samples = {"validation_score": validation, "training_score": model._scored_rows(job, course)}
        row_scores = {name: model._row_scores(rows, job.rows) for name, rows in samples.items()}
    figures = {name: float(scores.mean()) for name, scores in row_scores.items()}
    figures |= model._figures(job, course, figures.get("training_score"))
    course.next_check = max(course.steps_done + CHECK_STEPS, int(course.steps_done * CHECK_GROWTH))
    # All ranks must take the same decisions.
    figures, overfitted = job.ranks.gather((figures, _overfitted(model, course, row_scores)))[0]
    return Check(figures, row_scores, overfitted)


def act_on(latest: Check, model: "Trainable", course: Course) -> None:
    """Called after the epoch's figures are recorded."""
    if not latest.row_scores:
        return
    score = latest.figures["validation_score"]
    fraction = 1.0 if course.finished else float(course.fractions(course.epoch, 0, 1)[0])
    course.worse_checks = course.worse_checks + 1 if latest.overfitted else 0
    if not course.best or score >= course.best["score"]:
        course.best = {"epoch": course.epoch, "fraction": fraction, "score": score}
        kept = {name: model._tensors[name].clone() for name in model._kept}
        model._tensors.update({BEST + name: tensor for name, tensor in (kept | latest.row_scores).items()})

    stop = course.worse_checks >= PATIENCE and course.epoch >= 1.25 * course.best["epoch"]
    if stop and course.may_stop_early and not course.finished:
        # Go back to the best parameters, and run through the rest of the schedule quickly from there.
        restore_best(model)
        course.hurry_epoch, course.hurry_fraction = course.epoch, course.best["fraction"]
        course.epochs = min(course.epochs, course.epoch + max(int(course.best["epoch"]) // 3, 2))
        course.may_stop_early = False
    if course.held_rows_return and (stop or fraction >= RETURN_FRACTION):
        course.holding = course.held_rows_return = False
        forget_best(model, course)
    if course.finished and course.best:
        restore_best(model)
        forget_best(model, course)
