"""help() is enough: everything public says what it takes, and shows an example that runs."""

import doctest
import inspect
import re
import typing

import numpy as np
import pandas as pd
import pytest
import torch
import typing_extensions

import fastrbm

pytestmark = pytest.mark.filterwarnings("ignore")
MODULES = [fastrbm, fastrbm.ops, fastrbm.nn, fastrbm.interop, fastrbm.plots, fastrbm.files]
# Helpers that users meet but need not call.
WITH_ONE_LINE = re.compile(r"Parameters\.\w+|LazyRows")


def is_ours(member):
    return getattr(getattr(member, "fget", member), "__module__", "").startswith("fastrbm")


def public_objects():
    """Inherited methods count once, under the first class that has them."""
    found = {}
    for module in MODULES:
        for name in module.__all__:
            owner = getattr(module, name)
            prefix = "nn." * (module is fastrbm.nn)
            found.setdefault(owner, prefix + name)
            for attribute, member in inspect.getmembers(owner) if inspect.isclass(owner) else ():
                inherited_wrapper = attribute == "fit_transform" or attribute.startswith("set_")
                if not attribute.startswith("_") and not inherited_wrapper and is_ours(member):
                    found.setdefault(getattr(member, "__func__", member), f"{prefix}{name}.{attribute}")
    return {name: member for member, name in found.items() if not name.endswith("extra_repr")}


OBJECTS = public_objects()


def parameters_of(member):
    if (
        isinstance(member, property)
        or not callable(member)
        or (inspect.isclass(member) and issubclass(member, Warning))
    ):
        return None
    return [name for name in inspect.signature(member).parameters if name not in ("self", "cls")]


def test_the_search_finds_methods_properties_and_functions():
    assert {"BernoulliRBM.sample", "BernoulliRBM.components_", "nn.BernoulliRBM.loss", "gibbs_sweeps"} <= set(OBJECTS)


@pytest.mark.parametrize("name", OBJECTS)
def test_it_describes_every_parameter_and_has_an_example(name):
    member = OBJECTS[name]
    text = inspect.cleandoc(member.__doc__ or "")
    assert text and "docs/" not in text and not re.search(r"^\s*\{.*\}$", text, re.MULTILINE)
    parameters = parameters_of(member)
    if parameters is None or WITH_ONE_LINE.fullmatch(name):
        return
    described = {word for names in re.findall(r"^    ([\w, ]+): ", text, re.MULTILINE) for word in names.split(", ")}
    assert set(parameters) <= described
    is_record = inspect.isclass(member) and "Args:" not in text
    assert is_record or ">>> " in text


@pytest.mark.parametrize("name", [name for name, member in OBJECTS.items() if ">>> " in (member.__doc__ or "")])
def test_its_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(typing, "override", typing_extensions.override, raising=False)  # rbms expects Python 3.12
    for library in ("rbms", "learnergy"):
        if name.endswith(f"_{library}"):
            pytest.importorskip(library)
    names = {"fastrbm": fastrbm, "np": np, "pd": pd, "torch": torch}
    examples = doctest.DocTestParser().get_doctest(OBJECTS[name].__doc__, names, name, None, None)
    assert doctest.DocTestRunner().run(examples).failed == 0
