"""Takes back a call that failed before it had trained."""

from copy import copy
from types import TracebackType
from typing import Any, Self

from fastrbm.errors import DivergenceError


class Undo:
    """On an error, puts a model's attributes back as they were on entry, unless `commit` was called.

    The copies are shallow. Only training steps write to a tensor in place, and the loop takes those back itself.
    """

    def __init__(self, model: object) -> None:
        self.model = model
        self.attributes: dict[str, Any] | None = None

    def __enter__(self) -> Self:
        self.attributes = dict(vars(self.model))
        for name in self.attributes.keys() & {"_learner", "_progress"}:
            self.attributes[name] = copy(self.attributes[name])
        return self

    def commit(self) -> None:
        """This also frees the earlier model's tensors."""
        self.attributes = None

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None or self.attributes is None:
            return
        # A first fit that diverges at once keeps its starting parameters, as its last good ones.
        if "_learner" in self.attributes or not isinstance(error, DivergenceError):
            vars(self.model).clear()
            vars(self.model).update(self.attributes)
