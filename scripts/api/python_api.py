"""The package's names and signatures."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from inspect import Parameter

from facts import Api, requires


def signature_facts(name: str, function: Callable[..., object]) -> Iterator[str]:
    parameters = [it for it in inspect.signature(function).parameters.values() if it.name != "self"]
    required = []
    for position, parameter in enumerate(parameters):
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            yield f"{name} takes any number of {parameter.kind.description} arguments"
            continue
        if parameter.kind != Parameter.POSITIONAL_ONLY:
            yield f"{name} takes {parameter.name} by keyword"
        if parameter.kind != Parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at position {position}"
        if parameter.default is Parameter.empty:
            required.append(parameter.name)
        else:
            yield f"{name} defaults {parameter.name} to {parameter.default!r}"
    yield requires(name, required)


def class_facts(name: str, cls: type, instance: object) -> Iterator[str]:
    """What is inherited from PyTorch is left out, as it changes with PyTorch's version."""
    own = [it for it in cls.__mro__ if it.__module__.partition(".")[0] == "orthostep"]
    for base in cls.__mro__:
        if base not in own and base is not object:
            yield f"{name} is a subclass of {base.__qualname__}"
    members = {member for base in own for member in vars(base)} | {
        *getattr(instance, "__dict__", ())
    }
    if dataclasses.is_dataclass(cls):
        members |= {field.name for field in dataclasses.fields(cls)}
    for member in (it for it in members if not it.startswith("_")):
        value = inspect.getattr_static(cls, member, None)
        if inspect.isroutine(value):
            yield from signature_facts(f"{name}.{member}", getattr(cls, member))
            continue
        yield f"{name}.{member} can be read"
        if instance is not None and not (isinstance(value, property) and value.fset is None):
            yield f"{name}.{member} can be set"


class PythonApi(Api):
    def facts(self, released: list[str]) -> set[str]:
        # Imported here, so that the other two checks run without the package.
        import torch

        import orthostep

        # Only an instance shows the attributes that `__init__` sets.
        instances = {"Muon": orthostep.Muon(torch.nn.Linear(2, 2))}
        facts = set()
        for name in orthostep.__all__:
            value = getattr(orthostep, name)
            facts.add(f"{name} is exported")
            if callable(value):
                facts.update(signature_facts(name, value))
            if inspect.isclass(value):
                facts.update(class_facts(name, value, instances.get(name)))
        return facts
