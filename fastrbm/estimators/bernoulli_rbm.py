"""The Bernoulli RBM, trained with weighted persistent chains."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from fastrbm.data.checks import check_values
from fastrbm.data.sources import Source
from fastrbm.data.training_set import TrainingSet
from fastrbm.errors import LikelihoodWarning, check_choice, check_count
from fastrbm.estimators.docstrings import with_shared_text
from fastrbm.estimators.inputs import Call
from fastrbm.estimators.rbm import RbmEstimator
from fastrbm.estimators.rows import weighted_mean
from fastrbm.inference import partition, samples
from fastrbm.inference.imputation import impute
from fastrbm.inference.layer import Layer
from fastrbm.inference.likelihood import free_energy, pseudo_likelihood
from fastrbm.inference.model import BernoulliModel
from fastrbm.inference.modes import STARTS, Modes, find_modes
from fastrbm.inference.partition import LogPartition
from fastrbm.inference.sampling import Sampler
from fastrbm.learners.learner import Settings
from fastrbm.learners.pcd import PcdLearner, PcdSettings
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


def _free_energy(layer: Layer, rows: Tensor) -> Tensor:
    return free_energy(rows, layer.parameters)


def _pseudo_likelihood(layer: Layer, rows: Tensor) -> Tensor:
    return pseudo_likelihood(rows, layer.parameters, most_units=32 if rows.shape[1] <= 32 else 8)


def _check_optional_count(name: str, count: int | None) -> None:
    if count is not None:
        check_count(name, count)


@with_shared_text
class BernoulliRBM(RbmEstimator):
    """An RBM of binary units. Inputs in [0, 1] are read as probabilities.

    Args:
        n_components: Hidden units.
        learning_rate: "auto"; a number; or a function of the fraction of training done. The first two decay
            linearly, to 0 or with averaging to a half.
        beta: The weight of the newest chain statistic in its running average, as a number or such a function.
        n_chains: Persistent chains, whatever the batch size.
        gibbs_steps: Sweeps for each update. "auto" is 5 with the automatic rate, and 1 with your own.
        n_temperatures: Above 1, the chains use parallel tempering with this many rungs.
        jumps: Whether chains jump between modes, so that each mode gets its share. The weights then start from the
            data, and a fit ends by balancing the modes. "auto": with the automatic rate and no tempering.
        l1, l2: Priors on the weights. L1 is a soft threshold, so weights become exactly 0. With the automatic rate
            and no L1, "auto" turns L2 on if validation shows that the rows are being learnt by heart.
        centered: Whether the gradient is centred.
        averaging: Whether the model is a running average of the parameters. "auto": with the automatic rate and no L1.
        chain_statistic: "mean" uses the chains' hidden probabilities, and "sample" their states, as the paper does.
        {validation_fraction}
            "auto" holds out a tenth of a long fit's rows, which rejoin before its end.
        {settings of every estimator}

    Attributes:
        {fitted attributes}
        h_samples_: (n_chains, hidden): the persistent chains.

    Example:
        >>> X = np.tile([[1, 1, 0, 0], [0, 0, 1, 1]], (50, 1))
        >>> rbm = fastrbm.BernoulliRBM(4, n_iter=300, random_state=0).fit(X)
        >>> rbm.impute([[1, np.nan, np.nan, np.nan]], random_state=0).round()
        array([[1., 1., 0., 0.]])
    """

    _kind = "BernoulliRBM"
    _settings_type = PcdSettings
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

    def free_energy(self, X: Any) -> Any:
        """F(v), where P(v) = exp(-F(v)) / Z.

        Args:
            X: (rows, features).

        Returns:
            (rows,), in X's kind of array.

        Example:
            >>> fastrbm.BernoulliRBM(2, n_iter=2).fit(np.eye(8)).free_energy(np.eye(8)).shape
            (8,)
        """
        return like(X, self._over_visible(_free_energy, X))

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
        return like(X, self._over_visible(_pseudo_likelihood, X))

    def log_likelihood(self, X: Any) -> Any:
        """log P(v) in nats, with log Z from `log_partition()`.

        Args:
            X: (rows, features), of 0 and 1.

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
            X: (rows, features), of 0 and 1.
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
            method: "exact", which needs a layer of at most 25 units; "annealed", in both directions; or "auto".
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
        enumerable = min(weight.shape) <= partition.MOST_EXACT_UNITS
        if method == "exact" and not enumerable:
            raise ValueError(
                f"An exact log Z needs a layer of at most {partition.MOST_EXACT_UNITS} units; use 'annealed'."
            )
        exact = enumerable and method != "annealed"
        self._take_anchors(anchors)
        findings = self._findings()
        known = findings.log_partition if (n_chains, n_steps, random_state) == (None, None, None) else None
        if known is not None and known.exact == exact:
            result = known
        elif exact:
            result = partition.exact_log_partition(model.parameters)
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

    def gibbs(self, v: Any, n_steps: int = 1) -> Any:
        """Visible states after block-Gibbs sweeps. Each call draws afresh.

        Args:
            v: (rows, features) or (features,): where the chains start. Bool is the fastest type.
            n_steps: Sweeps.

        Returns:
            Bool states in v's shape and kind of array.

        Example:
            >>> fastrbm.BernoulliRBM(2, n_iter=2).fit(np.eye(8)).gibbs(np.eye(8), n_steps=10).dtype
            dtype('bool')
        """
        check_count("n_steps", n_steps)
        if np.ndim(v) == 1:
            return self.gibbs(v[None] if hasattr(v, "__dlpack__") else np.asarray(v)[None], n_steps)[0]
        source = self._open_visible(v)
        sampler = self._sampler_for(source, random_state=None)
        return like(v, self._map_rows(partial(sampler.advanced, sweeps=n_steps), v, source, keep_bool=True))

    @with_shared_text
    def sample(
        self,
        n_samples: int = 1,
        *,
        n_steps: int | None = None,
        n_temperatures: int = 1,
        anchors: Any = None,
        random_state: Any = None,
    ) -> np.ndarray:
        """Draws from the model.

        With a layer of at most 20 units the draws are exact. Otherwise, or if `n_steps` or `n_temperatures` is given,
        each comes from its own chain. Annealing weighs the model's modes, and the chains jump between them.

        Args:
            n_samples: How many.
            n_steps: Sweeps of each chain; by default 1,000.
            n_temperatures: Above 1, each chain uses parallel tempering with this many rungs.
            {anchors}
            random_state: A seed. Without one, each call draws afresh.

        Returns:
            (n_samples, features): a float32 NumPy array of 0 and 1.

        Example:
            >>> fastrbm.BernoulliRBM(2, n_iter=2).fit(np.eye(8)).sample(5).shape
            (5, 8)
        """
        check_count("n_samples", n_samples)
        _check_optional_count("n_steps", n_steps)
        check_count("n_temperatures", n_temperatures)
        model = self._model()
        require_memory(CPU, {"n_samples": 5 * n_samples * len(model.parameters.weight)})
        self._take_anchors(anchors)
        seed = self._next_seed(random_state)
        states = samples.sample(model, self._modes, n_samples, sweeps=n_steps, temperatures=n_temperatures, seed=seed)
        return states.float().numpy()

    @with_shared_text
    def impute(
        self, X: Any, *, draw: bool = False, n_steps: int = 100, anchors: Any = None, random_state: Any = None
    ) -> Any:
        """Fills in missing cells, given the rest of their rows.

        Args:
            X: (rows, features), with NaN for a missing cell.
            draw: Whether a cell gets a sample of 0 or 1, in place of its probability.
            n_steps: Sweeps.
            {anchors}
            random_state: A seed. Without one, each call draws afresh.

        Returns:
            A filled copy of X, in its kind of array.

        Example:
            >>> fastrbm.BernoulliRBM.from_parameters(np.zeros((2, 1)), [0, 0], [0]).impute([[1, np.nan]])
            array([[1. , 0.5]])
        """
        check_count("n_steps", n_steps)
        source = self._open_visible(X)
        self._placed(near=source.device)
        self._take_anchors(anchors)
        sampler = self._sampler_for(source, random_state)
        fill = partial(impute, sampler=sampler, anchors=self._modes().anchors, sweeps=n_steps, draw=draw)
        return like(X, self._map_rows(fill, X, source, allow_nan=True))

    def _start(self, call: Call, settings: Settings, data: TrainingSet) -> Progress:
        self._unseeded_calls = 0
        self._latest_findings = None
        return super()._start(call, settings, data)

    def _model(self) -> BernoulliModel:
        return self._placed().model(self.precision, trained=bool(self._progress and self._progress.steps_done))

    def _log_likelihood(self, X: Any) -> Tensor:
        return -self._over_visible(_free_energy, X) - self.log_partition().value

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
        check_values(rows, 0, "A sample of anchors", unit_interval=True)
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
