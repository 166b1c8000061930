"""What RBM and BernoulliRBM share: the settings of persistent chains, likelihoods and samples."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from fastrbm.data.checks import check_values
from fastrbm.data.sources import Source
from fastrbm.data.training_set import TrainingSet
from fastrbm.errors import LikelihoodWarning, check_choice, check_count
from fastrbm.estimators.base import LayerEstimator
from fastrbm.estimators.docstrings import with_shared_text
from fastrbm.estimators.inputs import Call
from fastrbm.estimators.rows import weighted_mean
from fastrbm.estimators.transforms import hidden_activations
from fastrbm.inference import partition, samples
from fastrbm.inference.enumeration import MOST_BESIDE_MIXED, is_enumerable
from fastrbm.inference.imputation import Filler, by_completeness
from fastrbm.inference.likelihood import free_energy
from fastrbm.inference.marginals import marginal_free_energy
from fastrbm.inference.model import StochasticModel
from fastrbm.inference.modes import STARTS, Modes, find_modes
from fastrbm.inference.partition import LogPartition
from fastrbm.inference.pseudo_likelihood import pseudo_likelihood
from fastrbm.inference.sampling import Sampler
from fastrbm.learners.learner import Settings
from fastrbm.learners.pcd import PcdLearner
from fastrbm.learners.pcd_schedules import Schedule
from fastrbm.runtime.arrays import like
from fastrbm.runtime.devices import CPU, require_memory
from fastrbm.runtime.seeds import Purpose, generator, seed_from
from fastrbm.runtime.trees import map_tensors
from fastrbm.training.progress import Progress
from fastrbm_kernels.state import Parameters


@dataclass
class _Findings:
    """What has been worked out for one set of parameters."""

    parameters: Parameters  # a copy, on the host
    modes: Modes | None = None
    log_partition: LogPartition | None = None


# The sweeps that sum out missing cells, where the caller does not choose them.
FILLING_SWEEPS = 100


def _check_optional_count(name: str, count: int | None) -> None:
    if count is not None:
        check_count(name, count)


class StochasticRBM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, LayerEstimator):
    _learner: PcdLearner
    # Neither is part of the model, so neither is saved.
    _unseeded_calls = 0
    _latest_findings: _Findings | None = None

    def __init__(
        self,
        n_components: int = 256,
        *,
        learning_rate: Schedule | str = "auto",
        beta: Schedule = 1.0,
        n_chains: int | str = "auto",
        gibbs_steps: int | str = "auto",
        n_temperatures: int = 1,
        jumps: bool | str = "auto",
        l1: float = 0.0,
        l2: float | str = "auto",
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
        self.jumps = jumps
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
        """(n_chains, hidden): the persistent chains' hidden states."""
        check_is_fitted(self)
        if self._learner.chains is None:
            raise AttributeError("This model has not been trained, so it has no chains.")
        return self._learner.chains.hidden.cpu().float().numpy()

    def transform(self, X: Any) -> Any:
        """The hidden units' probabilities. Missing cells are summed out, by sampling.

        Args:
            X: (rows, features).

        Returns:
            (rows, n_components), in X's kind of array.

        Example:
            >>> fastrbm.BernoulliRBM(4, n_iter=2).fit(np.eye(8)).transform(np.eye(8)[:3]).shape
            (3, 4)
        """
        source = self._open_visible(X)
        up = self._with_holes(
            source, self._learner.layer.up, lambda rows, filler: filler.expected(rows, filler.hidden_means)
        )
        return hidden_activations(self, X, source, up)

    def free_energy(self, X: Any) -> Any:
        """F(v), where P(v) = exp(-F(v)) / Z. Missing cells are summed out.

        Args:
            X: (rows, features).

        Returns:
            (rows,), in X's kind of array.

        Example:
            >>> fastrbm.BernoulliRBM(2, n_iter=2).fit(np.eye(8)).free_energy(np.eye(8)).shape
            (8,)
        """
        return like(X, self._free_energy(X))

    def score_samples(self, X: Any) -> Any:
        """Each row's pseudo-likelihood: exact up to 32 features, and beyond that estimated from 8 of them.

        Args:
            X: (rows, features).

        Returns:
            (rows,), in X's kind of array.

        Example:
            >>> fastrbm.BernoulliRBM(2, n_iter=2).fit(np.eye(8)).score_samples(np.eye(8)).shape
            (8,)
        """
        source, model = self._open_visible(X), self._model()
        columns = 32 if self.n_features_in_ <= 32 else 8
        score = partial(pseudo_likelihood, model=model, most_columns=columns)
        by_rows = partial(by_completeness, whole=score, holed=partial(score, has_missing=True))
        return like(X, self._in_own_units(self._map_rows(by_rows, X, source, allow_nan=True), source))

    def log_likelihood(self, X: Any) -> Any:
        """log P(v) of each row's known cells, in nats, with log Z from `log_partition()`.

        Args:
            X: (rows, features). A BernoulliRBM's are 0, 1 or NaN.

        Returns:
            (rows,), in X's kind of array.

        Example:
            >>> coins = fastrbm.BernoulliRBM.from_parameters(np.zeros((2, 1)), [0, 0], [0])
            >>> np.exp(coins.log_likelihood(np.eye(2))).round(2)
            array([0.25, 0.25])
        """
        return like(X, self._log_likelihood(X))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean of `log_likelihood`.

        Args:
            X: (rows, features). A BernoulliRBM's are 0, 1 or NaN.
            y: Ignored.
            sample_weight: (rows,).

        Example:
            >>> round(fastrbm.BernoulliRBM.from_parameters(np.zeros((2, 1)), [0, 0], [0]).score(np.eye(2)), 3)
            -1.386
        """
        return weighted_mean(self._log_likelihood(X), sample_weight)

    @with_shared_text
    def log_partition(
        self,
        method: str = "auto",
        *,
        n_chains: int | None = None,
        n_steps: int | None = None,
        anchors: Any = None,
        random_state: Any = None,
    ) -> LogPartition:
        """log Z. The latest result is what `log_likelihood` and `score` use, while the parameters stay the same.

        Args:
            method: "exact", which needs a layer of at most 25 units, or beside other than binary columns 20 hidden
                ones; "annealed", in both directions; or "auto".
            n_chains: Annealing runs; by default 128 on a CPU and 1,024 on a GPU.
            n_steps: The length of each. By default they lengthen until the interval is narrow, up to 16,000.
            {anchors}
            random_state: The seed of the annealing; by default the model's own.

        Returns:
            Its `value`, with an interval from `lower` to `upper`.

        Example:
            >>> fastrbm.BernoulliRBM(2, n_iter=2).fit(np.eye(8)).log_partition().exact
            True
        """
        check_choice("method", method, ("auto", "exact", "annealed"))
        _check_optional_count("n_chains", n_chains)
        _check_optional_count("n_steps", n_steps)
        model = self._model()
        weight = model.parameters.weight
        enumerable = is_enumerable(model, partition.MOST_EXACT_UNITS)
        if method == "exact" and not enumerable:
            most = f"{partition.MOST_EXACT_UNITS}" if model.is_binary else f"{MOST_BESIDE_MIXED} hidden"
            raise ValueError(f"An exact log Z needs a layer of at most {most} units; use 'annealed'.")
        exact = enumerable and method != "annealed"
        self._take_anchors(anchors)
        findings = self._findings()
        known = findings.log_partition if (n_chains, n_steps, random_state) == (None, None, None) else None
        if known is not None and known.exact == exact:
            result = known
        elif exact:
            result = partition.exact_log_partition(model)
        else:
            chains = max(n_chains or (1024 if weight.is_cuda else 128), 2)
            seed = self._own_seed() if random_state is None else seed_from(random_state)
            result = partition.annealed_log_partition(model, self._modes(), chains, n_steps, seed)
        findings.log_partition = result
        if not result.directions_agree:
            warnings.warn(
                f"The two directions of annealing disagree on log Z: {result.forward:.2f} forward and "
                f"{result.reverse:.2f} in reverse. Give log_partition() more n_steps, or rows of data as anchors.",
                LikelihoodWarning,
                stacklevel=2,
            )
        return result

    def _start(self, call: Call, settings: Settings, data: TrainingSet) -> Progress:
        self._unseeded_calls = 0
        self._latest_findings = None
        return super()._start(call, settings, data)

    def _model(self) -> StochasticModel:
        return self._placed().model(self.precision, trained=bool(self._progress and self._progress.steps_done))

    def _log_likelihood(self, X: Any) -> Tensor:
        return -self._free_energy(X) - self.log_partition().value

    def _free_energy(self, X: Any) -> Tensor:
        source = self._open_visible(X)

        def holed(rows: Tensor, filler: Filler) -> Tensor:
            energies, is_empty = marginal_free_energy(rows, filler), rows.isnan().all(1)
            return energies.masked_fill_(is_empty, -self.log_partition().value) if is_empty.any() else energies

        energy = self._with_holes(source, partial(free_energy, parameters=self._learner.parameters), holed)
        return -self._in_own_units(-self._map_rows(energy, X, source, allow_nan=True), source)

    def _in_own_units(self, log_densities: Tensor, source: Source) -> Tensor:
        """From the model's units to the data's."""
        return log_densities

    def _with_holes(
        self, source: Source, whole: Callable[[Tensor], Tensor], holed: Callable[[Tensor, Filler], Tensor]
    ) -> Callable[[Tensor], Tensor]:
        """A function of any rows. Only one that meets a missing cell makes chains, and those always draw alike."""
        if not source.dtype.is_floating_point:
            return whole
        filler = cache(lambda: self._filler(source, FILLING_SWEEPS, anchors=None, random_state=0))
        return partial(by_completeness, whole=whole, holed=lambda rows: holed(rows, filler()))

    def _filler(self, source: Source, sweeps: int, anchors: Any, random_state: Any) -> Filler:
        check_count("n_steps", sweeps)
        self._placed(near=source.device)
        self._take_anchors(anchors)
        return Filler(self._sampler_for(source, random_state), self._modes().anchors, sweeps)

    def _advanced(self, X: Any, sweeps: int) -> Tensor:
        check_count("n_steps", sweeps)
        source = self._open_visible(X)
        sampler = self._sampler_for(source, random_state=None)
        return self._map_rows(partial(sampler.advanced, sweeps=sweeps), X, source, keep_bool=True)

    def _sample(self, count: int, sweeps: int | None, temperatures: int, anchors: Any, random_state: Any) -> Tensor:
        check_count("n_samples", count)
        _check_optional_count("n_steps", sweeps)
        check_count("n_temperatures", temperatures)
        model = self._model()
        require_memory(CPU, {"n_samples": (5 if model.is_binary else 12) * count * len(model.parameters.weight)})
        self._take_anchors(anchors)
        return samples.sample(model, self._modes, count, sweeps, temperatures, self._next_seed(random_state))

    def _findings(self) -> _Findings:
        """For the present parameters."""
        parameters, findings = self._placed().parameters, self._latest_findings
        if findings is None or not all(map(torch.equal, findings.parameters.to(parameters.weight), parameters)):
            copies = Parameters._make(tensor.to("cpu", copy=True) for tensor in parameters)
            findings = self._latest_findings = _Findings(copies)
        return findings

    def _take_anchors(self, anchors: Any) -> None:
        if anchors is None:
            return
        source, model = self._open_visible(anchors), self._model()
        chosen = np.random.default_rng(0).choice(source.rows, min(source.rows, 2 * STARTS), replace=False)
        rows = source.read(np.sort(chosen)).to(model.parameters.weight)
        check_values(rows, 0, "A sample of anchors", self._settings_type.unit_interval, allow_nan=True)
        rows = torch.where(rows.isnan(), rows.nanmean(0).nan_to_num_(), rows)
        self._latest_findings = _Findings(self._findings().parameters, map_tensors(Tensor.cpu, find_modes(model, rows)))

    def _modes(self) -> Modes:
        """They are kept on the host, so that a pickle opens anywhere."""
        model, findings = self._model(), self._findings()
        findings.modes = findings.modes or map_tensors(Tensor.cpu, find_modes(model))
        return map_tensors(lambda tensor: tensor.to(model.parameters.weight.device), findings.modes)

    def _own_seed(self) -> int:
        return self._progress.seed if self._progress else seed_from(self.random_state)

    def _next_seed(self, random_state: Any) -> int:
        """Successive unseeded calls draw afresh, and the model's seed fixes the whole sequence."""
        if random_state is not None:
            return seed_from(generator(seed_from(random_state), Purpose.SAMPLE))
        self._unseeded_calls += 1
        call_number = self._learner.earlier_draws + self._unseeded_calls
        return seed_from(generator(self._own_seed(), Purpose.SAMPLE, call_number))

    def _sampler_for(self, source: Source, random_state: Any) -> Sampler:
        weight = self._learner.parameters.weight
        chunks = len(source.chunk_starts(weight.device, least_width=weight.shape[1]))
        return Sampler(self._model(), self._next_seed(random_state), repeats=chunks)
