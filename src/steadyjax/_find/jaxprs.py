"""The one module that knows how a jaxpr is laid out, which changes between versions."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, cast

import jax
import numpy as np
from jax.extend import core

from steadyjax._find.origins import Slopes, is_jax_numerics
from steadyjax._find.program import (
    Call,
    Collective,
    Cond,
    Equation,
    Identity,
    Literal,
    Mapped,
    Operation,
    Origin,
    Partition,
    Program,
    Scan,
    Variable,
    While,
    Widening,
    identity,
)
from steadyjax._find.steps import Body, CondFlow, ScanFlow, Step, Steps

Rewrite = Callable[[Sequence[Equation]], Iterator[Equation]]

# Primitives that run a jaxpr once, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "composite": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "custom_partitioning": "call",
}
IDENTITIES = {
    "copy",
    "device_put",
    "layout_constraint",
    "name",
    "optimization_barrier",
    "preduced",
    "pvary",
    "reduced_vary_cast",
    "reshard",
    "sharding_constraint",
    "stop_gradient",
    "vary_unreduced_cast",
}
# These differ from their plain forms only in the type of their result.
PLAIN_COLLECTIVES = {
    "all_gather_invariant": "all_gather",
    "all_gather_reduced": "all_gather",
    "psum_invariant": "psum",
    "unreduced_psum": "psum",
    "unreduced_reduce_scatter": "reduce_scatter",
}
OPAQUE = {"ffi_call", "io_callback", "pure_callback", "buffer_callback"}
# Their jaxpr only says how to combine two numbers.
COMBINERS = ("scatter", "reduce", "select_and_scatter")
DTYPE_PARAMS = {"dtype", "new_dtype", "preferred_element_type"}


def donates(jaxpr: Any) -> bool:
    """Whether running this would delete any array that it is given."""
    return any(any(eqn.params.get("donated_invars", ())) for eqn in jaxpr.eqns)


def uses_outside_refs(jaxpr: Any) -> bool:
    return any(isinstance(constant, jax.Ref) for constant in jaxpr.consts)


def type_of(variable: Any) -> Any:
    return variable.aval


def dtype_of(variable: Any) -> Any:
    return variable.aval.dtype


def read(jaxpr: Any, rewrite: Rewrite = iter) -> Program:
    """`rewrite` is given the equations of this program, and of each one inside it."""
    if jaxpr.jaxpr.is_high:
        # JAX's coming forms of `checkpoint` and custom rules are opaque until lowered.
        traced: Any = jax.jit(core.jaxpr_as_fun(jaxpr)).trace(*jaxpr.in_avals)
        jaxpr = traced.lojax.jaxpr
    return _Reader(rewrite).program(jaxpr)


def read_steps(closed: Any) -> Steps:
    """The equations as they are, with no call or loop taken apart."""
    return _steps(closed, _Kinds())


def _steps(closed: Any, kinds: "_Kinds") -> Steps:
    jaxpr = closed.jaxpr
    steps = tuple(
        Step(
            inputs=tuple(map(_atom, eqn.invars)),
            outputs=tuple(eqn.outvars),
            apply=_applier(eqn.primitive, eqn.params),
            has_effects=bool(eqn.effects),
            signature=kinds.signature(eqn),
            kind=kinds.of_equation(eqn),
            flow=_flow(eqn, kinds),
        )
        for eqn in jaxpr.eqns
    )
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    outputs = tuple(map(_atom, jaxpr.outvars))
    return Steps(constants, tuple(jaxpr.invars), steps, outputs)


def _flow(eqn: Any, kinds: "_Kinds") -> CondFlow | ScanFlow | None:
    name, params = eqn.primitive.name, eqn.params
    inputs = map(_atom, eqn.invars)  # Each field takes the next few.

    def body(closed: Any, given: Iterable[Any]) -> Body:
        return Body(_steps(closed, kinds), tuple(given))

    if name == "cond":
        choice, *operands = inputs
        return CondFlow(choice, tuple(body(x, operands) for x in params["branches"]))
    if name == "scan" and "jaxpr" in params:
        constant_count, carry_count = _scan_counts(params)
        return ScanFlow(
            body=body(params["jaxpr"], islice(inputs, constant_count)),
            carry=tuple(islice(inputs, carry_count)),
            stacks=tuple(inputs),
            length=params["length"],
            reverse=params["reverse"],
        )
    return None


class _Kinds:
    """Numbers that are equal for equations, or jaxprs, that differ only in names."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}
        self.jaxprs: dict[int, int] = {}

    def signature(self, eqn: Any) -> int:
        inputs = tuple(map(type_of, eqn.invars))
        return self._number(inputs, tuple(map(type_of, eqn.outvars)))

    def of_equation(self, eqn: Any) -> int:
        params = tuple((key, self._of_param(x)) for key, x in eqn.params.items())
        return self._number(eqn.primitive, params, self.signature(eqn))

    def _of_param(self, value: Any) -> Hashable:
        if isinstance(value, tuple):
            return tuple(map(self._of_param, value))
        if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return cast(Hashable, value)
        if id(value) not in self.jaxprs:
            self.jaxprs[id(value)] = self._of_jaxpr(value)
        return self.jaxprs[id(value)]

    def _of_jaxpr(self, closed: Any) -> int:
        jaxpr = getattr(closed, "jaxpr", closed)
        made = [variable for eqn in jaxpr.eqns for variable in eqn.outvars]
        variables = [*jaxpr.constvars, *jaxpr.invars, *made]
        places = {variable: place for place, variable in enumerate(variables)}

        def named(atoms: Sequence[Any]) -> Hashable:
            return tuple(places.get(x, identity(x)) for x in map(_atom, atoms))

        return self._number(
            tuple(map(id, getattr(closed, "consts", ()))),
            tuple((self.of_equation(eqn), named(eqn.invars)) for eqn in jaxpr.eqns),
            named(jaxpr.outvars),
        )

    def _number(self, *description: Hashable) -> int:
        return self.numbers.setdefault(description, len(self.numbers))


class _Reader:
    def __init__(self, rewrite: Rewrite = iter) -> None:
        self.rewrite = rewrite
        self.programs: dict[int, Program] = {}
        self.slopes = Slopes()
        self.in_jax_numerics = False

    def program(self, jaxpr: Any) -> Program:
        if id(jaxpr) not in self.programs:
            self.programs[id(jaxpr)] = self._new_program(jaxpr)
        return self.programs[id(jaxpr)]

    def called(self, eqn: Any) -> Program:
        jaxpr = eqn.params[CALLS[eqn.primitive.name]]
        outside = self.in_jax_numerics
        file = getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_filename or ""
        self.in_jax_numerics = outside or is_jax_numerics(file)
        program = self.program(jaxpr)
        self.in_jax_numerics = outside
        return program

    def _new_program(self, closed: Any) -> Program:
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = getattr(closed, "consts", ())
        converted = [
            self.equation(eqn, self.origin(eqn, id(jaxpr)))
            for eqn in jaxpr.eqns
            if eqn.outvars  # One without is a print, or the like.
        ]
        equations = tuple(self.rewrite(converted))
        outputs = tuple(map(_atom, jaxpr.outvars))
        return Program(
            constants=dict(zip(jaxpr.constvars, constants, strict=True)),
            inputs=tuple(jaxpr.invars),
            equations=equations,
            outputs=outputs,
            last_uses=_last_uses(equations, outputs),
        )

    def origin(self, eqn: Any, jaxpr_id: int) -> Origin:
        name = eqn.primitive.name
        origin = Origin(
            traceback=eqn.source_info.traceback,
            name_stack=str(eqn.source_info.name_stack),
            function=eqn.params["name"] if name == "jit" else None,
            in_jax_numerics=self.in_jax_numerics,
        )
        return replace(
            origin, slope_of=self.slopes.primitive_of(name, origin, jaxpr_id)
        )

    def equation(self, eqn: Any, origin: Origin) -> Equation:
        name, params = eqn.primitive.name, eqn.params
        inputs = tuple(map(_atom, eqn.invars))
        head = (name, inputs, tuple(eqn.outvars), origin)

        if name in ("new_ref", "empty_ref"):
            raise NotImplementedError("it uses a `jax.Ref`")
        if name in IDENTITIES:
            return Identity(*head)
        if CALLS.get(name) in params:
            return Call(*head, self.called(eqn))
        if name == "custom_linear_solve":
            # Four functions' constants come first. Only the third function runs.
            counts = params["const_lengths"]
            start = counts.matvec + counts.vecmat
            used = inputs[start : start + counts.solve] + inputs[sum(counts) :]
            call = Call(*head, self.program(params["jaxprs"].solve))
            return replace(call, inputs=used)
        if name == "cond":
            return Cond(*head, tuple(map(self.program, params["branches"])))
        if name == "scan" and "jaxpr" in params:
            constant_count, carry_count = _scan_counts(params)
            return Scan(
                *head,
                body=self.program(params["jaxpr"]),
                constant_count=constant_count,
                carry_count=carry_count,
                length=params["length"],
                reverse=params["reverse"],
                stacked=tuple(var.aval for var in eqn.outvars[carry_count:]),
            )
        if name == "while":
            return While(
                *head,
                test=self.program(params["cond_jaxpr"]),
                body=self.program(params["body_jaxpr"]),
                test_constant_count=params["cond_nconsts"],
                body_constant_count=params["body_nconsts"],
            )
        if name == "shard_map":
            sizes = params["mesh"].shape
            manual = [axis for axis in sizes if axis in params["newly_manual_axes"]]
            return Mapped(
                *head,
                body=self.program(params["jaxpr"]),
                axis_sizes={axis: sizes[axis] for axis in manual},
                input_partitions=tuple(map(_partition, params["in_specs"])),
                output_partitions=tuple(map(_partition, params["out_specs"])),
            )
        if axes := _mesh_axes(eqn):
            collective = Collective(*head, axes, params)
            return replace(collective, name=PLAIN_COLLECTIVES.get(name, name))
        return _operation(eqn, head)


def _operation(eqn: Any, head: tuple[Any, Any, Any, Any]) -> Operation:
    primitive = eqn.primitive
    # Programs are replayed on one device.
    params = {
        key: None if key in ("sharding", "out_sharding", "out_shardings") else value
        for key, value in eqn.params.items()
    }
    holds_code = any(True for _ in core.jaxprs_in_params(params))
    is_opaque = primitive.name in OPAQUE or (
        holds_code and not primitive.name.startswith(COMBINERS)
    )
    result_types = tuple(var.aval for var in eqn.outvars)

    def widened(widening: Widening) -> Callable[..., list[Any]]:
        wide = {key: _wide_param(key, params[key], widening) for key in params}
        return _applier(primitive, wide)

    apply = _applier(primitive, params)
    dtypes = tuple(map(dtype_of, eqn.invars))
    return Operation(*head, params, apply, result_types, is_opaque, dtypes, widened)


def _applier(primitive: Any, params: dict[str, Any]) -> Callable[..., list[Any]]:
    bind_params = primitive.get_bind_params(params)

    def apply(*operands: Any) -> list[Any]:
        results = primitive.bind(*operands, **bind_params)
        return list(results) if primitive.multiple_results else [results]

    return apply


def _wide_param(key: str, value: Any, widening: Widening) -> Any:
    if key == "precision":
        return (jax.lax.Precision.HIGHEST,) * 2
    if key in DTYPE_PARAMS and value is not None:
        return widening.dtype(value)
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):  # A combiner.
        variables = getattr(value, "jaxpr", value).invars
        scalars = [np.zeros((), widening.dtype(dtype_of(v))) for v in variables]
        run = partial(widening.run, _Reader().program(value))
        closed = jax.make_jaxpr(run)(*scalars)
        return closed if isinstance(value, core.ClosedJaxpr) else closed.jaxpr
    return value


def _atom(atom: Any) -> Any:
    if not isinstance(atom, core.Literal):
        return atom
    # As a plain array, since JAX's own literal remembers the mesh it was made in.
    aval: Any = atom.aval
    return Literal(np.asarray(atom.val, aval.dtype))


def _scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    if "num_carry" in params:  # Before JAX 0.11.
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def _as_tuple(axes: Any) -> tuple[Any, ...]:
    if axes is None:
        return ()
    return tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def _partition(spec: jax.sharding.PartitionSpec) -> Partition:
    return tuple(map(_as_tuple, spec.partitions))


def _mesh_axes(eqn: Any) -> tuple[Any, ...]:
    """The mesh axes that a collective works along. An array's axes are integers."""
    axes = _as_tuple(eqn.params.get("axis_name", eqn.params.get("axes")))
    return tuple(axis for axis in axes if not hasattr(axis, "__index__"))


def _last_uses(
    equations: tuple[Equation, ...], outputs: tuple[Variable | Literal, ...]
) -> tuple[tuple[Variable, ...], ...]:
    needed_later = set(outputs)
    last_uses = []
    for equation in reversed(equations):
        touched = {*equation.inputs, *equation.outputs}
        unneeded = touched - needed_later
        last_uses.append(tuple(v for v in unneeded if not isinstance(v, Literal)))
        needed_later |= touched
    return tuple(reversed(last_uses))
