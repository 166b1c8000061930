"""Scores during training, the best parameters so far, and what to do about overfitting."""

import math
from typing import TYPE_CHECKING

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
    for name in model._kept:
        model._tensors.pop(BEST + name, None)


def measure(model: "Trainable", job: Job, course: Course) -> None:
    validation, figures = job.validation_rows(course), model._figures(job, course)
    if validation is not None:
        figures["validation_score"] = model._quick_score(validation, job.rows)
        figures["training_score"] = figures.get("pseudo_likelihood") or model._quick_score(job.probe(course), job.rows)
    course.measured = job.ranks.gather(figures)[0]  # all ranks must take the same decisions
    course.next_check = max(course.steps_done + CHECK_STEPS, int(course.steps_done * CHECK_GROWTH))


def review(model: "Trainable", course: Course) -> None:
    """Called after the epoch's figures are recorded."""
    if "validation_score" not in course.measured or course.open_ended:
        return
    score, training_score, best = course.measured["validation_score"], course.measured["training_score"], course.best
    fraction = 1.0 if course.finished else float(course.fractions(course.epoch, 0, 1)[0])
    if not best or score >= best["score"]:
        course.best = {"epoch": course.epoch, "fraction": fraction, "score": score, "training_score": training_score}
        course.worse_checks = 0
        model._tensors.update({BEST + name: model._tensors[name].clone() for name in model._kept})
    else:
        # Noise moves both scores together. Overfitting pulls them apart.
        loss, gain = best["score"] - score, training_score - best["training_score"]
        course.worse_checks = course.worse_checks + 1 if gain > 0 and loss > 0.01 * abs(best["score"]) else 0

    overfits = course.worse_checks >= PATIENCE and course.epoch >= 1.25 * course.best["epoch"]
    if overfits and course.may_stop_early and not course.finished:
        # Go back to the best parameters, and let the rate die away from there.
        restore_best(model)
        course.hurry_epoch, course.hurry_fraction = course.epoch, course.best["fraction"]
        course.epochs = min(course.epochs, course.epoch + max(int(course.best["epoch"]) // 3, 2))
        course.may_stop_early = False
    if course.held_rows_return and (overfits or fraction >= RETURN_FRACTION):
        course.holding = course.held_rows_return = False
        forget_best(model, course)
    if course.finished and course.best:
        restore_best(model)
        forget_best(model, course)
