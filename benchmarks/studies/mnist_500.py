"""MNIST with 500 hidden units: trained on random binarisations of the images, and scored on the test rows."""

import argparse
import time
from typing import Any

import numpy as np

from benchmarks.studies.study import Study
from fastrbm import BernoulliRBM

# An epoch is a pass over so many binarisations of each image.
COPIES = 20


def measure(seed: int, study: Study) -> dict[str, Any]:
    options, train = study.options, study.grey_mnist()["train"]
    scored = study.arrays("mnist_binarized")["test"]
    if options.validate:
        train, scored = train[:55000], np.random.default_rng(0).random((5000, 784)) < train[55000:]
    random = np.random.default_rng(1)
    train = np.concatenate([random.random(train.shape, np.float32) < train for _ in range(COPIES)])
    settings = {name: getattr(options, name) for name in ("n_iter", "batch_size", "gibbs_steps", "learning_rate")}
    model = BernoulliRBM(
        500, averaging=True, n_chains=options.batch_size, random_state=seed, validation_fraction=0, **settings
    )
    start, processor = time.perf_counter(), time.process_time()
    model.fit(train, checkpoint=options.model)
    times = {"seconds": time.perf_counter() - start, "processor_seconds": time.process_time() - processor}
    log_z, unnormalised = model.log_partition(n_steps=options.annealing_steps), -float(model.free_energy(scored).mean())
    estimates = {name: unnormalised - getattr(log_z, name) for name in ("forward", "reverse", "value")}
    return {**settings, **times, **estimates, "lower": unnormalised - log_z.upper, "upper": unnormalised - log_z.lower}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--n-iter", type=int, default=36)
    parser.add_argument("--batch-size", type=int, default=256, help="also the number of chains")
    parser.add_argument("--gibbs-steps", type=int, default=5)
    parser.add_argument("--learning-rate", type=float, default=0.25)
    parser.add_argument("--annealing-steps", type=int, default=30000)
    parser.add_argument("--validate", action="store_true", help="score 5,000 held-out training rows, not the test rows")
    parser.add_argument("--model", help="where to save the model")
    study = Study("mnist_500", __doc__, parser)
    given = study.options
    name = f"{'validation' if given.validate else 'test'}, {given.n_iter} epochs, rate {given.learning_rate}"
    study.run(f"{name}, batch {given.batch_size}, {given.gibbs_steps} sweeps", 0, measure, study)
