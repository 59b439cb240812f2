"""Compiling the twin, once. `parts` keeps that quick for a long program."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from steadyjax._find import jaxprs
from steadyjax._find.progress import Progress
from steadyjax._find.rounding import parts
from steadyjax._find.rounding.store import Packed, Row, Store

# On a CPU, XLA makes one kernel of a whole loop over tiny arrays. If its body is long,
# LLVM takes a minute over that. An XLA without this pass ignores the name.
LONG_PROGRAM: dict[str, Any] = {"xla_disable_hlo_passes": "small-while-loop-hoisting"}


class Compiled:
    """Like `jax.jit(function)`, for switches and arguments with the types of these.

    The function gets its switches as a list of scalars. If it indexed one array, each
    kernel would do so in its own way. As it is, the kernels of like operations are the
    same, and XLA compiles only one of them. A loop does read them from the array.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        switches: np.ndarray,
        arguments: Sequence[Any],
        progress: Progress,
    ) -> None:
        trace = jax.make_jaxpr(function, return_shape=True)
        jaxpr, shapes = trace(list(switches), *arguments)
        program = jaxprs.read_steps(jaxpr)
        self.structure = jax.tree.structure(shapes)
        self.constants = list(program.constants.values())
        inputs = [*program.inputs, *program.constants]

        def run(true: Any, all_switches: Any, *arrays: Any) -> Packed:
            rows = {inputs[n]: Row(all_switches, n) for n in range(len(switches))}
            store = Store(dict(zip(inputs, arrays, strict=True)), rows)
            parts.run(program, store, true)
            return store.packed(program.outputs)

        run.__name__ = function.__name__  # For JAX's logs and errors.
        lowered = jax.jit(run).lower(*self._inputs(switches, arguments))
        options = LONG_PROGRAM if parts.is_long(program) else None
        job = partial(lowered.compile, options)
        self.executable = progress.wait_for("compiling", job)

    def __call__(self, switches: np.ndarray, *arguments: Any) -> Any:
        results = self.executable(*self._inputs(switches, arguments))
        return jax.tree.unflatten(self.structure, results.unpacked())

    def _inputs(self, switches: np.ndarray, arguments: Sequence[Any]) -> list[Any]:
        settings = switches.tolist()
        on_device = {each: jax.device_put(np.int32(each)) for each in set(settings)}
        scalars = [on_device[each] for each in settings]
        return [True, switches, *scalars, *jax.tree.leaves(arguments), *self.constants]
