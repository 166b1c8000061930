"""Pretraining and fine-tuning against Adam from scratch, given the same time, on MNIST.

Time is processor time on one thread, or wall time on a GPU. The scratch run gets as many whole epochs as cover it.
"""

import copy
import math
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.studies.study import Study
from fastrbm import BernoulliRBM, DeepBeliefNetwork
from fastrbm.estimators import finetune

# Chosen with the last 10,000 training rows held out.
TUNED = {
    "batch_size": 256,
    "learning_rate": 8e-3,
    "optimizer": partial(torch.optim.AdamW, weight_decay=0.03, fused=True),
}


def clock() -> float:
    if not torch.cuda.is_available():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def from_scratch(network: nn.Sequential, seed: int) -> nn.Sequential:
    """The same layers, with Kaiming's start, or for sigmoids Glorot's times four."""
    torch.manual_seed(seed)
    fresh, sigmoid = copy.deepcopy(network), any(isinstance(module, nn.Sigmoid) for module in network)
    for linear in (module for module in fresh if isinstance(module, nn.Linear)):
        nn.init.xavier_uniform_(linear.weight, 4) if sigmoid else nn.init.kaiming_uniform_(linear.weight, 0.01)
        nn.init.zeros_(linear.bias)
    return fresh


def compare(
    seed: int,
    arrays: dict[str, np.ndarray],
    stack: DeepBeliefNetwork,
    labelled: int | None,
    epochs: int,
    options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """With no labels the score is squared error per image, else the percentage of test errors.

    `options` are tuned ones, for an autoencoder with a linear code. Both of its runs then have bf16 products.
    """
    train, labels = arrays["train"], None
    in_bf16 = partial(torch.autocast, "cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16, bool(options))
    options = options or {}
    start = clock()
    stack.set_params(random_state=seed).fit(train)
    pretraining = clock() - start
    if labelled is None:
        with in_bf16():
            tuned = stack.fine_tune_autoencoder(train, linear_code=bool(options), n_iter=epochs, **options)
    else:
        rows = np.random.default_rng(seed).permutation(len(train))[:labelled]
        train, labels = train[rows], arrays["train_labels"][rows].astype(np.int64)
        tuned = stack.fine_tune_classifier(train, labels, n_iter=epochs)
    seconds = clock() - start
    scratch_epochs = math.ceil(epochs * seconds / (seconds - pretraining))
    with in_bf16():
        scratch = from_scratch(tuned, seed)
        finetune.train(scratch, train, labels, n_iter=scratch_epochs, random_state=seed, **options)
    scratch_seconds = clock() - start - seconds

    @torch.no_grad()
    def score(network: nn.Sequential) -> float:
        outputs = network(torch.tensor(arrays["test"], device=next(network.parameters()).device)).cpu().numpy()
        wrong = (
            ((outputs - arrays["test"]) ** 2).sum(1)
            if labels is None
            else 100 * (outputs.argmax(1) != arrays["test_labels"])
        )
        return float(wrong.mean())

    times = {"seconds": seconds, "pretraining_seconds": pretraining, "scratch_seconds": scratch_seconds}
    return {
        "pretrained": score(tuned),
        "scratch": score(scratch),
        "epochs": epochs,
        "scratch_epochs": scratch_epochs,
        **times,
    }


if __name__ == "__main__":
    study = Study("pretraining", __doc__)
    arrays = study.grey_mnist()

    def sigmoids(*widths: int, epochs: int) -> DeepBeliefNetwork:
        return DeepBeliefNetwork([BernoulliRBM(width, gibbs_steps=1, jumps=False) for width in widths], n_iter=epochs)

    cases = {
        "ReLU autoencoder, short": (DeepBeliefNetwork([1000, 500, 250, 30], n_iter=1), None, 5),
        "sigmoid autoencoder, linear code": (sigmoids(1000, 500, 250, 30, epochs=10), None, 40, TUNED),
        "6 sigmoid layers of 128, all labels": (sigmoids(*[128] * 6, epochs=3), 60000, 8),
        "ReLU 256-128-64, 1,000 labels": (DeepBeliefNetwork([256, 128, 64], n_iter=2), 1000, 100),
        "sigmoid 256-128, 1,000 labels": (sigmoids(256, 128, epochs=5), 1000, 100),
    }
    for seed in range(3):
        for case, arguments in cases.items():
            study.run(case, seed, compare, arrays, *arguments)
