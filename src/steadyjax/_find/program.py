"""A traced program, in a form that is the same on every version of JAX."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Variable = Hashable
Axis = Hashable  # The name of a mesh axis.
# For each dimension of an array, the mesh axes that it is split over.
Partition = tuple[tuple[Axis, ...], ...]


@dataclass(frozen=True, eq=False)
class Literal:
    value: Any


Atom = Variable | Literal


@dataclass(frozen=True, eq=False)
class Origin:
    """Where an equation was written."""

    traceback: Any  # Only as far out as the function whose jaxpr holds the equation.
    name_stack: str  # Such as "transpose(jvp(encoder))/attention".
    function: str | None = None  # The name of the jitted function that it calls.
    # JAX reuses the jaxpr of a function like `norm`, with its first caller's traceback.
    in_jax_numerics: bool = False
    slope_of: str | None = None  # The primitive whose derivative it is part of.


@dataclass(frozen=True, eq=False)
class Equation:
    name: str
    inputs: tuple[Variable | Literal, ...]
    outputs: tuple[Variable, ...]
    origin: Origin


@dataclass(frozen=True, eq=False)
class Program:
    constants: Mapping[Variable, Any]
    inputs: tuple[Variable, ...]
    equations: tuple[Equation, ...]
    outputs: tuple[Variable | Literal, ...]
    # For each equation, the variables that nothing after it reads.
    last_uses: tuple[tuple[Variable, ...], ...]


class Widening(NamedTuple):
    dtype: Callable[[Any], Any]  # From a dtype to the one that replaces it.
    run: Callable[..., list[Any]]  # It runs a program on operands of those dtypes.


@dataclass(frozen=True, eq=False)
class Operation(Equation):
    """One primitive. `apply` takes its operands, and returns a list of results."""

    params: Mapping[str, Any]
    apply: Callable[..., list[Any]]
    result_types: tuple[Any, ...]  # Each has a shape and a dtype.
    is_opaque: bool  # It runs code that we can't see, such as a callback or a kernel.
    operand_dtypes: tuple[Any, ...] = ()
    # It makes an `apply` for wider operands, with products at the highest precision.
    widened: Callable[[Widening], Callable[..., list[Any]]] | None = None


@dataclass(frozen=True, eq=False)
class Identity(Equation):
    """It passes its inputs on, with only a new name, type or placement."""


@dataclass(frozen=True, eq=False)
class Call(Equation):
    body: Program


@dataclass(frozen=True, eq=False)
class Cond(Equation):
    """The first input chooses the branch, which gets the others."""

    branches: tuple[Program, ...]


@dataclass(frozen=True, eq=False)
class Scan(Equation):
    """The inputs are the constants, the carry, and the arrays to loop over."""

    body: Program
    constant_count: int
    carry_count: int
    length: int
    reverse: bool
    stacked: tuple[Any, ...]  # The shape and dtype of each output after the carry.


@dataclass(frozen=True, eq=False)
class While(Equation):
    """The inputs are the test's constants, the body's constants, and the carry."""

    test: Program
    body: Program
    test_constant_count: int
    body_constant_count: int


@dataclass(frozen=True, eq=False)
class Mapped(Equation):
    """A `shard_map` or a `pmap`. Each device runs the body on its part."""

    body: Program
    axis_sizes: Mapping[Axis, int]
    input_partitions: tuple[Partition, ...]
    output_partitions: tuple[Partition, ...]


@dataclass(frozen=True, eq=False)
class Collective(Equation):
    """An operation across the devices along `axes`, or the device's index on them."""

    axes: tuple[Axis, ...]
    params: Mapping[str, Any]


def identity(atom: Atom) -> Hashable:
    """This is equal for two atoms that surely hold the same value."""
    if isinstance(atom, Literal):
        return atom.value.dtype, atom.value.shape, atom.value.tobytes()
    return atom


def programs_in(program: Program) -> Iterator[Program]:
    """This program, and each one inside it, once for each place that runs it."""
    yield program
    for equation in program.equations:
        for body in bodies(equation):
            yield from programs_in(body)


def bodies(equation: Equation) -> tuple[Program, ...]:
    match equation:
        case Call() | Scan() | Mapped():
            return (equation.body,)
        case While():
            return equation.test, equation.body
        case Cond():
            return equation.branches
        case _:
            return ()
