"""The tensors inside typed state: dataclasses, named tuples, lists and dictionaries."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import is_dataclass
from typing import Any, TypeVar

from torch import Tensor

State = TypeVar("State")


def tensors_in(state: object) -> Iterator[Tensor]:
    if isinstance(state, Tensor):
        yield state
    elif is_dataclass(state):
        yield from tensors_in(vars(state))
    elif isinstance(state, (dict, list, tuple)):
        for member in state.values() if isinstance(state, dict) else state:
            yield from tensors_in(member)


def map_tensors(function: Callable[[Tensor], Tensor], state: State) -> State:
    """A copy with the function's result for each tensor. A tensor that stands in two places still does afterwards."""
    results: dict[int, Tensor] = {}

    def mapped(value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in results:
                results[id(value)] = function(value)
            return results[id(value)]
        if is_dataclass(value):
            twin = copy(value)
            vars(twin).update(mapped(vars(value)))
            return twin
        if isinstance(value, dict):
            return {name: mapped(member) for name, member in value.items()}
        if isinstance(value, (list, tuple)):
            return getattr(value, "_make", type(value))(map(mapped, value))
        return value

    return mapped(state)
