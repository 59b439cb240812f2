"""A traced program that is only to be run again, in a form that compiles quickly."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from steadyjax._find.program import Atom, Variable


@dataclass(frozen=True, eq=False)
class Step:
    """An equation, with whatever programs it holds."""

    inputs: tuple[Atom, ...]
    outputs: tuple[Variable, ...]
    apply: Callable[..., list[Any]]
    has_effects: bool
    signature: int  # It is the same for steps that take and give the same types.
    kind: int  # It is the same for steps that also compute the same function.
    flow: "CondFlow | ScanFlow | None"  # What it takes to trace one of those anew.


class Steps(NamedTuple):
    constants: Mapping[Variable, Any]
    inputs: tuple[Variable, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Atom, ...]


class Body(NamedTuple):
    program: Steps
    given: tuple[Atom, ...]  # The values from outside that are its first inputs.


class CondFlow(NamedTuple):
    choice: Atom
    branches: tuple[Body, ...]


class ScanFlow(NamedTuple):
    body: Body
    carry: tuple[Atom, ...]
    stacks: tuple[Atom, ...]
    length: int
    reverse: bool
