"""Prints the public names of whichever package PYTHONPATH names, as a JSON list of facts.

A later package is compatible if its list has all of an earlier one's.
"""

import inspect
import json
from collections.abc import Iterator
from inspect import Parameter
from typing import Any

import gpud

PROTOCOLS = ("__call__", "__enter__", "__exit__")


def function_facts(name: str, function: Any) -> Iterator[str]:
    parameters = inspect.signature(function).parameters.values()
    required = []
    for position, parameter in enumerate(parameters):
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            yield f"{name} takes {parameter.kind.description} arguments"
            continue
        if parameter.kind != Parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at position {position}"
        if parameter.kind != Parameter.POSITIONAL_ONLY:
            yield f"{name} takes the keyword {parameter.name}"
        if parameter.default is Parameter.empty:
            required.append(parameter.name)
        else:
            yield f"{name} has the default {parameter.name}={parameter.default!r}"

    # Requiring fewer arguments is compatible, so each longer call is stated too.
    for count in range(len(required), 16):
        yield f"{name} requires at most {count} arguments"
    yield f"{name} is {'async' if inspect.iscoroutinefunction(function) else 'blocking'}"


def class_facts(name: str, kind: type) -> Iterator[str]:
    for base in kind.__mro__[1:]:
        if base.__module__ == "builtins" or base.__name__ in gpud.__all__:
            yield f"{name} is a {base.__name__}"
    for member in {*dir(kind), *inspect.get_annotations(kind)}:
        if not member.startswith("_") or member in PROTOCOLS:
            yield from facts(f"{name}.{member}", getattr(kind, member, None))


def facts(name: str, thing: object) -> Iterator[str]:
    yield f"{name} exists"
    if inspect.isfunction(thing):
        yield from function_facts(name, thing)
    elif inspect.isclass(thing):
        yield from class_facts(name, thing)


if __name__ == "__main__":
    names = [*gpud.__all__, "__version__"]
    print(json.dumps([fact for name in names for fact in facts(name, getattr(gpud, name))]))
