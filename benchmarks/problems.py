"""The shapes that are timed."""

from typing import NamedTuple


class Shape(NamedTuple):
    rows: int
    visible: int
    hidden: int

    @classmethod
    def parse(cls, text: str) -> "Shape":
        return cls(*map(int, text.lower().split("x")))

    def __str__(self) -> str:
        return "{} × {} × {}".format(*self)


def _mnist(*rows: int) -> list[Shape]:
    return [Shape(count, 784, 500) for count in rows]


_LARGE = [Shape(4096, 3072, 1024), Shape(8192, 4096, 4096)]
_AWKWARD = [Shape(10, 805, 100), Shape(2000, 3072, 1000)]
SHAPES = {
    "cuda": {
        "ReLU step": _mnist(1, 128, 1024) + _AWKWARD + _LARGE,
        "published step": _mnist(1, 128, 1024),
        "sweep": _mnist(128, 2048, 65536) + _AWKWARD + _LARGE,
        "PCD-1": _mnist(128, 2048) + _AWKWARD + _LARGE,
        "PCD-100": _mnist(2000),
    },
    "cpu": {
        "ReLU step": _mnist(1, 128, 1024) + _AWKWARD,
        "published step": _mnist(1, 128),
        "sweep": _mnist(128, 2048) + _AWKWARD,
        "PCD-1": _mnist(10, 128, 2048) + _AWKWARD,
        "PCD-100": _mnist(128),
    },
}
QUICK_SHAPES = {"ReLU step": _mnist(1, 128), "sweep": _mnist(2048), "PCD-1": _mnist(128)}
