"""The Bernoulli RBM, trained with weighted persistent chains."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from fastrbm import likelihood, sampling
from fastrbm.arrays import like
from fastrbm.data.sources import Source
from fastrbm.devices import CPU, require_memory, upload
from fastrbm.errors import LikelihoodWarning, check_choice, check_count
from fastrbm.likelihood import Annealer, LogPartition
from fastrbm.model import weighted_mean
from fastrbm.sampling import Sampler
from fastrbm.training.course import ANNEAL, SAMPLE
from fastrbm.training.trainable import seed_from
from fastrbm.weighted_model import Schedule, WeightedModel, base_bias
from fastrbm_kernels.precision import full_precision

_SAMPLE_VALUES = {"cpu": 2**21, "cuda": 2**26}


class BernoulliRBM(WeightedModel):
    """An RBM of binary units. Inputs in [0, 1] are read as probabilities.

    Args:
        n_components: Hidden units.
        learning_rate: "auto"; a number; or a function of the fraction of training done. The first two decay
            linearly, to 0 or with averaging to a half.
        beta: The weight of the newest chain statistic in its running average, as a number or such a function.
        n_chains: Persistent chains, whatever the batch size.
        gibbs_steps: Sweeps for each update. "auto" is 5 with the automatic rate, and 1 with your own.
        n_temperatures: Above 1, the chains use parallel tempering with this many rungs.
        l1, l2: Priors on the weights. L1 is a soft threshold, so weights become exactly 0.
        centered: Whether the gradient is centred.
        averaging: Whether the model is a running average of the parameters. "auto": with the automatic rate and no L1.
        chain_statistic: "mean" uses the chains' hidden probabilities, and "sample" their states, as the paper does.

    docs/api.md describes the settings that all estimators have.
    """

    def __init__(
        self,
        n_components: int = 256,
        *,
        learning_rate: Schedule | str = "auto",
        beta: Schedule = 1.0,
        n_chains: int | str = "auto",
        gibbs_steps: int | str = "auto",
        n_temperatures: int = 1,
        l1: float = 0.0,
        l2: float = 0.0,
        centered: bool = True,
        averaging: bool | str = "auto",
        chain_statistic: str = "mean",
        batch_size: int | str = "auto",
        n_iter: int | str = "auto",
        validation_fraction: float | str = "auto",
        random_state: Any = None,
        verbose: int = 0,
        device: str = "auto",
        precision: str = "auto",
        distributed: bool = False,
    ) -> None:
        self.n_components = n_components
        self.learning_rate = learning_rate
        self.beta = beta
        self.n_chains = n_chains
        self.gibbs_steps = gibbs_steps
        self.n_temperatures = n_temperatures
        self.l1 = l1
        self.l2 = l2
        self.centered = centered
        self.averaging = averaging
        self.chain_statistic = chain_statistic
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.validation_fraction = validation_fraction
        self.random_state = random_state
        self.verbose = verbose
        self.device = device
        self.precision = precision
        self.distributed = distributed

    @property
    def h_samples_(self) -> np.ndarray:
        """The persistent chains' hidden states."""
        check_is_fitted(self)
        if "chains" not in self._tensors:
            raise AttributeError("This model has not been trained, so it has no chains.")
        return self._tensors["chains"].cpu().float().numpy()

    def free_energy(self, X: Any) -> Any:
        """F(v) for each row, where P(v) = exp(-F(v)) / Z."""
        return like(X, self._over_visible(self._free_energy, X))

    def score_samples(self, X: Any) -> Any:
        """Each row's pseudo-likelihood: exact up to 32 features, and beyond that estimated from 8 of them."""
        return like(X, self._over_visible(self._pseudo_likelihood, X))

    def log_likelihood(self, X: Any) -> Any:
        """log P(v) for each row, with log Z from `log_partition()`."""
        return like(X, self._log_likelihood(X))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log-likelihood."""
        return weighted_mean(self._log_likelihood(X), sample_weight)

    def log_partition(
        self, method: str = "auto", *, n_chains: int | None = None, n_steps: int | None = None, random_state: Any = None
    ) -> LogPartition:
        """log Z: "exact" if the smaller layer has at most 25 units, else "annealed" in both directions.

        By default annealing lengthens until its interval is narrow or it reaches 16,000 steps. The latest result is
        what `log_likelihood` and `score` use, for as long as the parameters stay the same.
        """
        check_choice("method", method, ("auto", "exact", "annealed"))
        for name, count in (("n_chains", n_chains), ("n_steps", n_steps)):
            check_count(name, 1 if count is None else count)
        parameters, cached = self._parameters(), vars(self).get("_log_partition")
        enumerable = min(parameters.weight.shape) <= likelihood.MOST_EXACT_UNITS
        if method == "exact" and not enumerable:
            raise ValueError(
                f"An exact log Z needs a layer of at most {likelihood.MOST_EXACT_UNITS} units; use 'annealed'."
            )
        exact, plain = enumerable and method != "annealed", (n_chains, n_steps, random_state) == (None, None, None)
        same = cached and all(torch.equal(old.to(new), new) for old, new in zip(cached[0], parameters, strict=True))
        if cached and same and plain and cached[1].exact == exact:
            result = cached[1]
        elif exact:
            result = likelihood.exact_log_partition(parameters)
        else:
            result = self._anneal(
                max(n_chains or (1024 if parameters.weight.is_cuda else 128), 2), n_steps, random_state
            )
        self._log_partition = [tensor.to("cpu", copy=True) for tensor in parameters], result
        if not result.directions_agree:
            warnings.warn(
                f"The two directions of annealing disagree on log Z: {result.forward:.2f} forward and "
                f"{result.reverse:.2f} in reverse. Trust only the interval, or raise n_steps in log_partition().",
                LikelihoodWarning,
                stacklevel=2,
            )
        return result

    def gibbs(self, v: Any, n_steps: int = 1) -> Any:
        """Boolean visible states after `n_steps` block-Gibbs sweeps from the rows of `v`, or from one vector."""
        check_count("n_steps", n_steps)
        if np.ndim(v) == 1:
            return self.gibbs(v[None] if hasattr(v, "__dlpack__") else np.asarray(v)[None], n_steps)[0]
        source = self._open_visible(v)
        sampler = self._sampler_for(source, random_state=None)
        return like(v, self._over_visible(partial(sampler.advanced, sweeps=n_steps), v, source, keep_bool=True))

    def sample(
        self, n_samples: int = 1, *, n_steps: int | None = None, n_temperatures: int = 1, random_state: Any = None
    ) -> np.ndarray:
        """Visible states of 0 and 1, as float32.

        With a layer of at most 20 units they are exact. Otherwise, or if `n_steps` (default 1,000) or
        `n_temperatures` is given, each comes from its own chain, started at a training chain or else by annealing.
        """
        for name, count in (
            ("n_samples", n_samples),
            ("n_steps", 1 if n_steps is None else n_steps),
            ("n_temperatures", n_temperatures),
        ):
            check_count(name, count)
        weight = self._parameters().weight
        require_memory(CPU, {"n_samples": 5 * n_samples * len(weight)})
        seed = self._next_seed(random_state)
        if min(weight.shape) <= sampling.MOST_EXACT_UNITS and n_steps is None and n_temperatures == 1:
            return self._sampler(seed).exact(n_samples).cpu().float().numpy()
        sweeps = n_steps or 1000
        at_once = max(_SAMPLE_VALUES[weight.device.type] // (max(weight.shape) * n_temperatures), 16)
        starts = range(0, n_samples, at_once)
        sampler = self._sampler(seed, repeats=len(starts))
        parts = []
        for start in starts:
            visible = self._starting_points(min(at_once, n_samples - start), seed_from(sampler.random))
            if n_temperatures == 1:
                sampler.sweep(visible, sweeps)
            else:
                visible = sampler.tempered(
                    visible, self._annealer(seed_from(sampler.random)).base_bias, sweeps, n_temperatures
                )
            parts.append(visible.cpu())
        return torch.cat(parts).float().numpy()

    def impute(self, X: Any, *, draw: bool = False, n_steps: int = 100, random_state: Any = None) -> Any:
        """X with each NaN replaced by its probability given the rest of the row, or with `draw` by a sample."""
        check_count("n_steps", n_steps)
        source = self._open_visible(X)
        sampler = self._sampler_for(source, random_state)
        base = self._annealer(seed_from(sampler.random)).base_bias
        fill = partial(sampler.impute, base_bias=base, sweeps=n_steps, draw=draw)
        return like(X, self._over_visible(fill, X, source, allow_nan=True))

    def _sampler_for(self, source: Source, random_state: Any) -> Sampler:
        weight = self._tensors["weight"]
        chunks = len(source.chunk_starts(weight.device, least_width=weight.shape[1]))
        return self._sampler(self._next_seed(random_state), repeats=chunks)

    def _free_energy(self, rows: Tensor) -> Tensor:
        return likelihood.free_energy(rows, self._parameters(rows))

    def _pseudo_likelihood(self, rows: Tensor) -> Tensor:
        return likelihood.pseudo_likelihood(rows, self._parameters(rows), most_units=32 if rows.shape[1] <= 32 else 8)

    def _log_likelihood(self, X: Any) -> Tensor:
        return -self._over_visible(self._free_energy, X) - self.log_partition().value

    @property
    def _own_seed(self) -> int:
        return self._course.seed if self._course else seed_from(self.random_state)

    def _next_seed(self, random_state: Any) -> int:
        """Successive calls draw afresh, and the model's seed fixes the whole sequence."""
        self._parameters()
        if random_state is not None:
            return seed_from(np.random.default_rng((seed_from(random_state), SAMPLE)))
        self._facts["draws"] = self._facts.get("draws", 0) + 1
        return seed_from(np.random.default_rng((self._own_seed, SAMPLE, self._facts["draws"])))

    def _annealer(self, seed: int) -> Annealer:
        base = base_bias(self._tensors["moments"]) if "moments" in self._tensors else None
        return Annealer(self._parameters(), base, seed, self.precision)

    def _starting_points(self, count: int, seed: int) -> Tensor:
        if "chains" in self._tensors and self._course and self._course.steps_done:
            chains, sampler = self._tensors["chains"], self._sampler(seed)
            order = np.resize(sampler.random.permutation(len(chains)), count)
            return sampler.visible_from(chains[upload(order, chains.device)])
        annealer = self._annealer(seed)
        ends, log_weights = annealer.forward(max(count, 64), 1000)
        # Weights correct the shares of the modes, but uneven ones would leave copies of a few chains.
        even = 1 / float(log_weights.softmax(0).square().sum()) > len(ends) / 10
        return (annealer.resampled(ends, log_weights) if even else ends)[:count]

    def _anneal(self, chains: int, steps: int | None, random_state: Any) -> LogPartition:
        origin = self._own_seed if random_state is None else seed_from(random_state)
        random = np.random.default_rng((origin, ANNEAL))
        with full_precision():
            samples = None
            if "chains" in self._tensors:
                samples = self._starting_points(chains, seed_from(random))
                self._sampler(seed_from(random)).sweep(samples, 200)
            return likelihood.annealed_log_partition(self._annealer(seed_from(random)), chains, steps, samples)
