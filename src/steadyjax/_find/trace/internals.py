"""Every name that depends on JAX's internals. Start here if a new JAX breaks a finder.

An `eqn` or a `jaxpr` is one of JAX's own, and not yet part of a `Program`.
"""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from types import CodeType
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.extend.core import primitives

JAX_FOLDER = jax.__path__[0] + os.sep
# What `stop_on_nan` records has these on its stack, inside the step and round it.
STOP_FOLDER = Path(__file__).parents[2] / "_stop"
RECORDER_FILES = {str(STOP_FOLDER / name) for name in ("dispatch.py", "recording.py")}
STEP_CALLER = str(STOP_FOLDER / "call.py")
NUMERICAL_FOLDERS = {"nn", "numpy", "ops", "scipy"}  # Not JAX's plumbing.
OPERATOR_FILES = {"array_methods.py", "ufunc_api.py", "ufuncs.py"}
UNIFORM_DRAW = "_uniform"  # The jitted function inside `jax.random.uniform`.
VJPS = {"vjp", "_vjp"}  # One of these is in the traceback of all that `grad` traces.
TRACING = "trace_to_jaxpr"  # A function whose name starts so runs all that is staged.
INDEXING = "rewriting_take"  # The function behind `x[i]`.
CUSTOM_VJP_CALL = "custom_vjp.__call__"
# From JAX 0.12.2, one of these is in the traceback of a backward rule.
BACKWARD_RULE_CALLS = {"_flatten_bwd", "_custom_vjp_bwd.<locals>.rule"}
# The jitted functions of `jax.numpy` that pass over a NaN on purpose.
SKIPS_NAN = re.compile(r"_?nan|fmax$|fmin$")
PRINT = "debug_print"
IO_CALLBACK = "io_callback"
CALLBACK_ERROR = "CpuCallback error"  # In the message, on a GPU too.
CALLBACK_LOG = "jax._src.callback"

# A name stack is such as "transpose(jvp(encoder))/attention".
TRANSFORMS = re.compile(r"\b(?:jvp|transpose|vmap|jit|pmap)\(|\)")
REPEATED_SCOPES = re.compile(r"(/.+)(?=\1/)")
RECOMPUTED = "rematted_computation"
JAX_SCOPES = {"", "checkpoint", RECOMPUTED, "shard_map"}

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
# These differ from their plain forms only in the type of their result.
PLAIN_COLLECTIVES = {
    "all_gather_invariant": "all_gather",
    "all_gather_reduced": "all_gather",
    "psum_invariant": "psum",
    "unreduced_psum": "psum",
    "unreduced_reduce_scatter": "reduce_scatter",
}
NEW_REFS = {"new_ref", "empty_ref"}
SHARDING_PARAMS = {"sharding", "out_sharding", "out_shardings"}
DTYPE_PARAMS = {"dtype", "new_dtype", "preferred_element_type"}


def is_jax(file: str) -> bool:
    return file.startswith(JAX_FOLDER)


@cache
def is_jax_numerics(file: str) -> bool:
    """Whether this file is part of `jax.numpy`, `jax.nn` or the like."""
    folders = Path(file.removeprefix(JAX_FOLDER)).parts
    return file.startswith(JAX_FOLDER) and not NUMERICAL_FOLDERS.isdisjoint(folders)


def is_jax_basics(file: str) -> bool:
    """Whether it is JAX's plumbing, or only what an operator such as `>` calls."""
    is_operator = Path(file).name in OPERATOR_FILES
    return is_jax(file) and (is_operator or not is_jax_numerics(file))


def frames(traceback: Any) -> Iterator[tuple[str, int, str]]:
    """The file, line and function of each, innermost first."""
    for frame in traceback.frames if traceback is not None else ():
        if frame.file_name == STEP_CALLER:
            return
        if frame.file_name not in RECORDER_FILES:
            yield frame.file_name, frame.line_num, frame.function_name


def codes(traceback: Any) -> Iterator[CodeType]:
    """The code of each frame, innermost first."""
    found = traceback.raw_frames()[0] if traceback is not None else ()
    return itertools.takewhile(lambda code: code.co_filename != STEP_CALLER, found)


def instruction_outside(traceback: Any, is_inside: Callable[[str], bool]) -> Any:
    """The innermost outside such files. To hash its code would read all of it."""
    if traceback is not None:
        for code, instruction in zip(*traceback.raw_frames(), strict=True):
            if not (is_inside(file := code.co_filename) or file in RECORDER_FILES):
                return id(code), instruction
    return None


def call_site(traceback: Any) -> Any:
    """The innermost instruction outside JAX."""
    return instruction_outside(traceback, is_jax) or (traceback and id(traceback))


def vmap_depth(name_stack: str) -> int:
    return name_stack.count("vmap(")


def is_differentiated(name_stack: str) -> bool:
    return "jvp(" in name_stack


def is_transposed(name_stack: str) -> bool:
    return "transpose(" in name_stack


def is_backward(name_stack: str) -> bool:
    # A checkpoint runs its forward pass again, inside the backward pass.
    return is_transposed(name_stack.rpartition(RECOMPUTED)[2])


def named_scopes(name_stack: str) -> str:
    """Those that came from `jax.named_scope`."""
    names = TRANSFORMS.sub("", name_stack).split("/")
    # An einsum makes a scope of its formula.
    scopes = "/".join(n for n in names if n not in JAX_SCOPES and "->" not in n)
    if name_stack.count("jvp(") > 1:  # A checkpoint's backward pass repeats them.
        scopes = REPEATED_SCOPES.sub("", f"/{scopes}/", count=1).strip("/")
    return scopes


def donates(jaxpr: Any) -> bool:
    """Whether running this would delete any array that it is given."""
    return any(
        any(eqn.params["donated_invars"])
        if "donated_invars" in eqn.params  # Inside a `jit`, nothing more is deleted.
        else any(map(donates, core.jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def operation_count(closed: Any) -> int:
    """With each step of a `scan`, and one of any other loop."""
    return sum(
        sum(map(operation_count, jaxprs_in(eqn))) * eqn.params.get("length", 1) or 1
        for eqn in opened(closed)[0].eqns
    )


def uses_an_input(closed: Any) -> bool:
    jaxpr, _ = opened(closed)
    used = [*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars)]
    return not set(map(id, used)).isdisjoint(map(id, jaxpr.invars))


def donated_inputs(closed: Any) -> list[int]:
    """The positions of the inputs that it donates, or uses to make what it donates."""
    jaxpr, _ = opened(closed)
    donated: set[int] = set()
    for eqn in reversed(jaxpr.eqns):
        if donated.isdisjoint(map(id, eqn.outvars)):
            flags = eqn.params.get("donated_invars", ())
            donated.update(id(v) for v, f in zip(eqn.invars, flags, strict=False) if f)
        else:
            donated.update(map(id, eqn.invars))
    return [i for i, variable in enumerate(jaxpr.invars) if id(variable) in donated]


def with_constants(closed: Any, change: Callable[[Any], Any]) -> Callable[..., Any]:
    """A function that runs the jaxpr, with each of its constants changed."""
    jaxpr, constants = opened(closed)
    return partial(jax.core.eval_jaxpr, jaxpr, list(map(change, constants)))


def with_first_result(closed: Any) -> Any:
    jaxpr, constants = opened(closed)
    info = jaxpr.debug_info._replace(result_paths=None)
    jaxpr = jaxpr.replace(outvars=jaxpr.outvars[:1], debug_info=info)
    return core.ClosedJaxpr(jaxpr, constants)


def rewritten(
    closed: Any,
    equation: Callable[[Any], Any],
    constant: Callable[[Any], Any] = lambda x: x,
    finish: Callable[[Any], Any] = lambda eqn: eqn,
) -> Any:
    """With each equation, and each constant or literal, changed at every depth.

    An equation is dropped if `equation` gives None. Otherwise its inside is rewritten,
    and it goes to `finish`, whose result is left as it is.
    """

    def atom(x: Any) -> Any:
        if not isinstance(x, core.Literal) or (value := constant(x.val)) is x.val:
            return x
        aval: Any = x.aval
        return core.Literal(np.asarray(value, aval.dtype), aval)

    def param(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(param, x))
        return program(x) if is_jaxpr(x) else x

    def inside(eqn: Any) -> Any:
        params = {name: param(value) for name, value in eqn.params.items()}
        return finish(eqn.replace(invars=list(map(atom, eqn.invars)), params=params))

    @cache  # Layers share their jaxprs.
    def program(closed: Any) -> Any:
        jaxpr, constants = opened(closed)
        eqns = [inside(eqn) for eqn in map(equation, jaxpr.eqns) if eqn is not None]
        jaxpr = jaxpr.replace(eqns=eqns, outvars=list(map(atom, jaxpr.outvars)))
        changed = core.ClosedJaxpr(jaxpr, list(map(constant, constants)))
        return in_form_of(closed, changed)

    return program(closed)


def equations(closed: Any) -> Iterator[Any]:
    """At every depth."""
    jaxpr, _ = opened(closed)
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from equations(inner)


def refs_in(closed: Any) -> list[Any]:
    """Those that it closes over. JAX moves an inner function's to the outermost."""
    return [x for x in opened(closed)[1] if isinstance(x, jax.Ref)]


def manual_axes(eqn: Any) -> dict[Any, int]:
    """The size of each axis of the `shard_map` or `pmap` that it is in."""
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
    return {axis: mesh.shape[axis] for axis in mesh.manual_axes}


def jaxprs_in(eqn: Any) -> Iterator[Any]:
    """Those in its parameters, or in its higher primitive's."""
    yield from core.jaxprs_in_params(
        getattr(eqn.params.get("_prim"), "params", eqn.params)
    )


def function_with_rule(eqn: Any) -> Any:
    """If it calls a function with a custom derivative rule, that function's jaxpr."""
    if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return eqn.params["call_jaxpr"]
    higher = eqn.params.get("_prim")
    return (
        higher.traced.jaxpr
        if type(higher).__name__.startswith("Custom") and hasattr(higher, "traced")
        else None
    )


def as_copy(eqn: Any) -> Any:
    return eqn.replace(primitive=primitives.copy_p)


def as_plain_call(eqn: Any, body: Any) -> Any:
    return eqn.replace(primitive=primitives.closed_call_p, params={"call_jaxpr": body})


def as_call_of(eqn: Any, f: Callable[..., Any]) -> Any:
    """`f` takes and returns the same types, and has no new effect."""
    axes = list(manual_axes(eqn).items())
    with eqn.ctx.manager, source_info_util.user_context(eqn.source_info.traceback):
        body = jax.make_jaxpr(f, axis_env=axes)(*(x.aval for x in eqn.invars))
    return as_plain_call(eqn.replace(effects=body.effects), body)


def without_higher_checkpoint(eqn: Any) -> Any:
    """`rewritten` can't look inside one, and a plain call has the same derivative."""
    higher = eqn.params.get("_prim")
    is_checkpoint = type(higher).__name__ == "RematTraced"
    return as_plain_call(eqn, higher.jaxpr) if is_checkpoint else eqn


def definition_of(jaxpr: Any) -> tuple[str, int, str]:
    """The file, line and name of the function which was traced."""
    info = opened(jaxpr)[0].debug_info
    return info.func_filename or "", info.func_lineno or 0, info.func_name


@contextlib.contextmanager
def quiet_callbacks() -> Iterator[None]:
    """JAX logs the whole traceback of a callback's error, and then raises it too."""
    log = logging.getLogger(CALLBACK_LOG)
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Its equations and variables, and the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def input_types(jaxpr: Any) -> list[Any]:
    return [variable.aval for variable in opened(jaxpr)[0].invars]


def in_form_of(original: Any, closed: Any) -> Any:
    """Before JAX 0.11, a jaxpr with its constants is another type than one without."""
    return closed if isinstance(original, core.ClosedJaxpr) else closed.jaxpr


def lowered(jaxpr: Any) -> Any:
    """With only plain primitives. A higher one, as `ldexp` has, hides its steps."""
    if not jaxpr.is_high:
        return jaxpr
    results = []

    def lower() -> None:
        traced: Any = jax.jit(core.jaxpr_as_fun(jaxpr)).trace(*jaxpr.in_avals)
        results.append(traced.lojax.jaxpr)

    # Inside `shard_map`, its collectives need their axes to be bound.
    mesh = jax.sharding.get_abstract_mesh()
    axes = [(axis, mesh.shape[axis]) for axis in mesh.manual_axes]
    jax.make_jaxpr(lower, axis_env=axes)()
    return results[0]


def file_of(jaxpr: Any) -> str:
    """That of the function which was traced."""
    return opened(jaxpr)[0].debug_info.func_filename or ""


def called(eqn: Any) -> tuple[Any, Sequence[Any]] | None:
    """If it only runs a jaxpr once, that jaxpr and the inputs that it gets."""
    name, params = eqn.primitive.name, eqn.params
    if CALLS.get(name) in params:
        return params[CALLS[name]], eqn.invars
    if name == "custom_linear_solve":
        # Four functions' constants come first. Only the third function runs.
        counts = params["const_lengths"]
        start = counts.matvec + counts.vecmat
        inputs = [*eqn.invars[start : start + counts.solve], *eqn.invars[sum(counts) :]]
        with eqn.ctx.manager:  # JAX lowers the jaxprs of other calls, but not these.
            return lowered(params["jaxprs"].solve), inputs
    return None


def scan_parts(params: Mapping[str, Any]) -> tuple[Any, int, int]:
    """Its body, and how many of its inputs are constants and how many are carried."""
    if "num_carry" in params:  # Before JAX 0.11.
        return params["jaxpr"], params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return params["jaxpr"], len(constants), len(carry)


def while_parts(params: Mapping[str, Any]) -> tuple[Any, Any, int, int]:
    """Its test and its body, and how many constants each has."""
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    return test, body, params["cond_nconsts"], params["body_nconsts"]


def shard_map_parts(params: Mapping[str, Any]) -> tuple[Any, dict[Any, int], Any, Any]:
    """Its body, the size of each axis that it maps, and how its arrays are split."""
    mapped = params["newly_manual_axes"]
    sizes = {axis: n for axis, n in params["mesh"].shape.items() if axis in mapped}

    def partitions(specs: Sequence[Any]) -> Any:
        return tuple(tuple(map(_as_tuple, spec.partitions)) for spec in specs)

    inputs, outputs = partitions(params["in_specs"]), partitions(params["out_specs"])
    return params["jaxpr"], sizes, inputs, outputs


def mesh_axes(params: Mapping[str, Any]) -> tuple[Any, ...]:
    """The mesh axes that a collective works along. An array's axes are integers."""
    axes = _as_tuple(params.get("axis_name", params.get("axes")))
    return tuple(axis for axis in axes if not hasattr(axis, "__index__"))


def applier(primitive: Any, params: Mapping[str, Any]) -> Callable[..., list[Any]]:
    """A function from the primitive's operands to a list of its results."""
    bind_params = primitive.get_bind_params(dict(params))

    def apply(*operands: Any) -> list[Any]:
        results = primitive.bind(*operands, **bind_params)
        return list(results) if primitive.multiple_results else [results]

    return apply


def _as_tuple(axes: Any) -> tuple[Any, ...]:
    if axes is None:
        return ()
    return tuple(axes) if isinstance(axes, tuple | list) else (axes,)
