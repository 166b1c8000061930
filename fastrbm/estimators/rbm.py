"""The RBM for tables and alignments, whose columns are binary, categorical or Gaussian."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import torch
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from fastrbm.data import sequences
from fastrbm.data.checks import check_weights
from fastrbm.data.schema import Kinds, Schema, as_units
from fastrbm.data.sources import Source, device_of, open_source
from fastrbm.data.training_set import TrainingSet
from fastrbm.errors import check_count
from fastrbm.estimators.docstrings import with_shared_text
from fastrbm.estimators.inputs import Call, Opened
from fastrbm.estimators.stochastic import FILLING_SWEEPS, StochasticRBM
from fastrbm.estimators.transforms import visible_means
from fastrbm.inference.couplings import pair_strengths
from fastrbm.inference.imputation import Filler, States, by_completeness
from fastrbm.learners.learner import Settings, same_shapes
from fastrbm.learners.pcd import MixedSettings
from fastrbm.learners.pcd_schedules import Schedule
from fastrbm.runtime.arrays import is_foreign, like
from fastrbm.runtime.devices import CPU, require_memory, resolve_device
from fastrbm.training.progress import Progress


@with_shared_text
class RBM(StochasticRBM):
    """An RBM for a table as it comes, or for aligned sequences. Missing cells are summed out.

    X is a data frame, an array, or a list of equal-length strings. NaN, None, pd.NA and empty text are missing, and so
    is a value that training did not see.

    Args:
        columns: "binary", "categorical" or "gaussian" for all columns, or a dict of those by name or position. By
            default, text and whole numbers with up to ten values are categories, and other numbers are Gaussian.
        identity: Each sequence of an alignment counts as one over the number of those that share this much of it.
            None counts them all alike.
        {settings of persistent chains}
        {settings of every estimator}

    Attributes:
        kinds_: Each column's kind, by name.
        unit_names_: What each visible unit stands for.
        components_: (hidden, units): the weights, for standardised numbers. Each categorical column's sum to 0.
        intercept_hidden_, intercept_visible_: The biases. That of a Gaussian column's square is its precision.
        history_, n_iter_, diagnostics_, route_: How training went.

    Example:
        >>> table = {"kind": ["ant", "whale"] * 50, "kilos": np.tile([1, 90], 50) * np.linspace(1, 1.2, 100)}
        >>> rbm = fastrbm.RBM(8, random_state=0).fit(pd.DataFrame(table))
        >>> rbm.impute(pd.DataFrame({"kind": [None], "kilos": [99.0]})).kind.tolist()
        ['whale']
    """

    _kind = "RBM"
    _settings_type = MixedSettings

    def __init__(
        self,
        n_components: int = 256,
        *,
        columns: Kinds = "auto",
        identity: float | None = 0.8,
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
        super().__init__(
            n_components=n_components,
            learning_rate=learning_rate,
            beta=beta,
            n_chains=n_chains,
            gibbs_steps=gibbs_steps,
            n_temperatures=n_temperatures,
            jumps=jumps,
            l1=l1,
            l2=l2,
            centered=centered,
            averaging=averaging,
            chain_statistic=chain_statistic,
            batch_size=batch_size,
            n_iter=n_iter,
            validation_fraction=validation_fraction,
            random_state=random_state,
            verbose=verbose,
            device=device,
            precision=precision,
            distributed=distributed,
        )
        self.columns = columns
        self.identity = identity

    @property
    def kinds_(self) -> dict[str | int, str]:
        """Each column's kind, by its name or position."""
        return {column.name: column.kind for column in self._schema.columns}

    @property
    def unit_names_(self) -> list[str]:
        """What each column of `components_` stands for, as in "age", "age²" and "species=Gentoo"."""
        return self._schema.unit_names

    @classmethod
    def from_parameters(cls, *parameters: Any, **params: Any) -> NoReturn:
        """Not for this class, since parameters say nothing of columns. `interop.from_rbms` takes a Potts model.

        Args:
            parameters, params: Ignored.

        Example:
            >>> fastrbm.RBM.from_parameters(np.zeros((2, 1)), [0, 0], [0])  # doctest: +IGNORE_EXCEPTION_DETAIL
            Traceback (most recent call last):
            TypeError: An RBM takes its columns from data
        """
        raise TypeError("An RBM takes its columns from data, so it must be fitted. BernoulliRBM has from_parameters.")

    @with_shared_text
    def sample(
        self,
        n_samples: int = 1,
        *,
        given: Mapping[Any, Any] | None = None,
        n_steps: int | None = None,
        n_temperatures: int = 1,
        anchors: Any = None,
        random_state: Any = None,
    ) -> Any:
        """Draws from the model: exactly with up to 20 hidden units, and else each from a chain of its own.

        Args:
            n_samples: How many.
            given: Values that all of them have, by column. An alignment's columns are its sites, from 0.
            n_steps: Sweeps of each chain; by default 1,000, or 300 with `given`.
            n_temperatures: Above 1, each chain uses parallel tempering with this many rungs. Not with `given`.
            {anchors}
            random_state: A seed. Without one, each call draws afresh.

        Returns:
            What was fitted: a data frame, a NumPy array or a list of sequences.

        Example:
            >>> rbm = fastrbm.RBM(4, n_iter=2).fit(["ACGT", "ACGA", "TCGA"])
            >>> [sequence[0] for sequence in rbm.sample(2, given={0: "T"})]
            ['T', 'T']
        """
        schema = self._schema
        if not given:
            return self._table(self._sample(n_samples, n_steps, n_temperatures, anchors, random_state))
        check_count("n_samples", n_samples)
        if n_temperatures != 1:
            raise ValueError("Tempered chains take no given values; leave out either given or n_temperatures.")
        require_memory(CPU, {"n_samples": 64 * n_samples * len(schema.columns)})
        row = schema.encode_given(given)
        source = self._as_units(np.repeat(row, n_samples, axis=0))
        filler = self._filler(source, 3 * FILLING_SWEEPS if n_steps is None else n_steps, anchors, random_state)
        return schema.table(self._filled_cells(source, filler, draw=True), given)

    @with_shared_text
    def impute(
        self, X: Any, *, draw: bool = False, n_steps: int = 200, anchors: Any = None, random_state: Any = None
    ) -> Any:
        """Fills in missing cells, given the rest of their rows. Every other cell stays as it is.

        Args:
            X: Rows like those that were fitted.
            draw: Whether a cell gets a sample, in place of the mean number or the likeliest category.
            n_steps: Sweeps.
            {anchors}
            random_state: A seed. Without one, each call draws afresh.

        Returns:
            A filled copy of X, of its kind.

        Example:
            >>> fastrbm.RBM(4, n_iter=20).fit(["ACGT", "ACGA", "TCGA"]).impute(["ANGT"])
            ['ACGT']
        """
        source = self._open_visible(X)
        filler = self._filler(source, n_steps, anchors, random_state)
        filled = self._schema.filled(X, self._filled_cells(source, filler, draw))
        return like(X, torch.tensor(filled)) if isinstance(X, Tensor) or is_foreign(X) else filled

    def gibbs(self, v: Any, n_steps: int = 1) -> Any:
        """Rows after block-Gibbs sweeps, of the kind that was fitted. Each call draws afresh.

        Args:
            v: Where the chains start: rows with no cell missing.
            n_steps: Sweeps.

        Example:
            >>> len(fastrbm.RBM(4, n_iter=2).fit(["ACGT", "ACGA", "TCGA"]).gibbs(["ACGT"], n_steps=10)[0])
            4
        """
        return self._table(self._advanced(v, n_steps))

    def inverse_transform(self, X: Any) -> Any:
        """The mean numbers and likeliest categories given these hidden units, as the kind of rows that was fitted.

        Args:
            X: (rows, n_components).

        Example:
            >>> rbm = fastrbm.RBM(4, n_iter=20).fit(["ACGT"] * 3)
            >>> rbm.inverse_transform(rbm.transform(["ACGT"]))
            ['ACGT']
        """
        return self._table(visible_means(self, X), are_means=True)

    def couplings(self, corrected: bool = True) -> pd.DataFrame:
        """How strongly each pair of columns is coupled. In a protein family, strong pairs tend to be in contact.

        It is the norm of the pair's weights, when the hidden units are summed out to second order. Gaps are left out.

        Args:
            corrected: Whether to take away the average product, which variable columns owe to their variability.

        Returns:
            (columns, columns), by name, with 0 on the diagonal.

        Example:
            >>> fastrbm.RBM(4, n_iter=2).fit(["ACGT", "ACGA", "TCGA"]).couplings().shape
            (4, 4)
        """
        schema = self._schema
        counted = [not (schema.alphabet and name.endswith(f"={sequences.GAP}")) for name in schema.unit_names]
        strengths = pair_strengths(self._model(), schema.column_of_unit, counted, corrected)
        return pd.DataFrame(strengths, index=schema.names, columns=schema.names)

    def mutation_effects(self, sequence: str) -> pd.DataFrame:
        """For a model of an alignment: what each single substitution adds to a sequence's log-likelihood.

        Args:
            sequence: Aligned, with every site known.

        Returns:
            (sites, letters), in nats. The sequence's own letters have 0.

        Example:
            >>> fastrbm.RBM(4, n_iter=2).fit(["ACGT", "ACGA", "TCGA"]).mutation_effects("ACGT").shape
            (4, 5)
        """
        schema = self._schema
        if not schema.alphabet:
            raise ValueError("Mutation effects are for a model that was fitted to an alignment.")
        (codes,), sites, letters = schema.encode([sequence], strict=True), len(schema.columns), len(schema.alphabet)
        if np.isnan(codes).any():
            raise ValueError(f"Site {np.isnan(codes).argmax()} of the sequence is not known; impute it first.")
        mutants = np.tile(codes, (sites, letters, 1))
        mutants[np.arange(sites), :, np.arange(sites)] = np.arange(letters)
        energies = self._free_energy(self._as_units(mutants.reshape(-1, sites))).cpu().numpy().reshape(sites, letters)
        return pd.DataFrame(energies[np.arange(sites), codes, None] - energies, columns=list(schema.alphabet))

    @property
    def _schema(self) -> Schema:
        check_is_fitted(self)
        assert self._learner.schema is not None
        return self._learner.schema

    def _open(self, call: Call) -> Opened:
        is_new = call.method == "fit" or not self.__sklearn_is_fitted__()
        schema = Schema.like(call.X, self.columns) if is_new else self._schema
        codes, weights = schema.encode(call.X), None
        if schema.alphabet and self.identity is not None:
            given = check_weights(call.sample_weight, len(codes))
            codes, weights = sequences.reweighted(
                codes, given, schema.units, self.identity, resolve_device(self.device)
            )
        validation = [] if call.validation is None else [open_source(schema.encode(call.validation), "validation")]
        return Opened([open_source(codes)], validation, int(self.n_components), schema, weights)

    def _start(self, call: Call, settings: Settings, data: TrainingSet) -> Progress:
        assert data.schema is not None
        names = pd.DataFrame(columns=data.schema.names) if data.schema.is_named else None
        return super()._start(call._replace(X=names), settings, data)

    def _assign(self, field: str, tensor: Tensor) -> None:
        present = self._learner.parameters if self.__sklearn_is_fitted__() else None
        if present is None or not same_shapes(present._replace(**{field: tensor}), present):
            raise ValueError("An RBM's parameters can be replaced only after a fit, and by ones of the same shape.")
        self._learner = self._learner.assign(present._replace(**{field: tensor}))

    def _as_units(self, codes: np.ndarray) -> Source:
        units = as_units(open_source(codes), self._schema, self._placed().parameters.weight.device)
        return replace(units, codes=codes)

    def _open_visible(self, X: Any) -> Source:
        self._placed(near=device_of(X))
        return X if isinstance(X, Source) else self._as_units(self._schema.encode(X))

    def _in_own_units(self, log_densities: Tensor, source: Source) -> Tensor:
        return log_densities + torch.from_numpy(self._schema.log_slopes(source.codes)).to(log_densities)

    def _table(self, states: Tensor, are_means: bool = False) -> Any:
        codes = self._schema.units.contract(states).cpu().numpy()
        return self._schema.table(self._schema.cells_of(codes, self._variances() if are_means else None))

    def _variances(self) -> np.ndarray:
        """Of the Gaussian columns, given the hidden units."""
        return 1 / self._learner.parameters.visible_bias[self._learner.units.squares].cpu().double().numpy()

    def _filled_cells(self, source: Source, filler: Filler, draw: bool) -> np.ndarray:
        """As `Schema.cells_of` gives them. Only those of missing cells mean anything."""
        schema, variances = self._schema, self._variances()
        gaussian = slice(0, schema.units.gaussian)

        def means(states: States) -> Tensor:
            """A bent column's mean must be taken in the data's units."""
            found = filler.visible_means(states)
            if gaussian.stop:
                found = found.double()
                found[:, gaussian] = torch.from_numpy(schema.cells_of(found[:, gaussian].cpu().numpy(), variances))
            return found

        def cells(rows: Tensor) -> Tensor:
            return schema.units.contract(rows.double())

        def holed(rows: Tensor) -> Tensor:
            return cells(filler.drawn(rows) if draw else filler.expected(rows, means))

        found = self._map_rows(lambda rows: by_completeness(rows, cells, holed), None, source, allow_nan=True).numpy()
        return schema.cells_of(found) if draw else found

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
