"""What a user should know about a finished fit."""

from fastrbm.data.training_set import TrainingSet
from fastrbm.learners.learner import Learner, Run, Stepper
from fastrbm.training.progress import Progress


def _constant_columns(data: TrainingSet) -> list[int]:
    constant = data.summaries[0].constant
    if data.schema is None:
        return constant.nonzero()[:, 0].tolist()
    varying = {
        column
        for column, is_constant in zip(data.schema.column_of_unit, constant.tolist(), strict=True)
        if not is_constant
    }
    return sorted(set(data.schema.order) - varying)


def record(learner: Learner, stepper: Stepper, data: TrainingSet, progress: Progress) -> None:
    progress.diagnostics = {
        "constant_features": _constant_columns(data),
        "idle_units": learner.idle_units(data.probe(progress)[0]),
        **stepper.diagnostics(),
    }


def worth_a_warning(learner: Learner, data: TrainingSet, progress: Progress) -> list[str]:
    constant, idle = (progress.diagnostics.get(name, []) for name in ("constant_features", "idle_units"))
    findings, features = [], data.sources[0].width
    if 4 * len(constant) > features:
        findings.append(
            f"{len(constant)} of {features} features are constant (see diagnostics_); consider dropping them."
        )
    if 2 * len(idle) > data.hidden:
        findings.append(f"{len(idle)} of {data.hidden} hidden units are dead or saturated. {learner.divergence_cure}")
    if len(constant) < features and learner.is_worse_than_the_mean(Run(data, progress)):
        findings.append(f"The model ended worse than predicting the mean. {learner.divergence_cure}")
    return findings
