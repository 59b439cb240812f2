"""Recognising the steps of a derivative that can be infinite, such as a root's."""

from pathlib import Path
from typing import Any

from jax.extend import core

from steadyjax._find.trace.internals import JAX_FOLDER, call_site, is_transposed, opened
from steadyjax._find.trace.places import Origin
from steadyjax._find.trace.primitives import STEEP

STEPS = {step for steps in STEEP.values() for step in steps}


class Slopes:
    """It must be shown every equation once, in order.

    Those of a derivative share their primitive's traceback, or at least its call site.
    """

    def __init__(self, jaxpr: Any) -> None:
        self.primitives: dict[Any, str] = {}
        self.seen: set[tuple[int, Any]] = set()
        if jaxpr.is_high:  # Lowering it drops a primitive whose value isn't used.
            self._see_all(jaxpr)

    def _see_all(self, jaxpr: Any) -> None:
        for eqn in opened(jaxpr)[0].eqns:
            origin = Origin(eqn.source_info.traceback, str(eqn.source_info.name_stack))
            self.primitive_of(eqn.primitive.name, origin, jaxpr)
            for inner in core.jaxprs_in_params(eqn.params):
                self._see_all(inner)

    def primitive_of(self, name: str, origin: Origin, jaxpr: Any) -> str | None:
        """The steep primitive whose derivative this equation is part of."""
        if origin.traceback is None:
            return None
        if name in STEPS and (steep := _called_by(name, origin)):
            return steep
        key = id(origin.traceback)
        steep = self.primitives.get(key)
        if is_transposed(origin.name_stack):
            steep = steep or self.primitives.get(call_site(origin.traceback))
            return steep if steep and name in STEEP[steep] else None

        # A checkpoint repeats the primitive itself, in another jaxpr.
        is_repeat = steep == name and (key, jaxpr) not in self.seen
        if steep and name in STEEP[steep] and not is_repeat:
            return steep
        if name in STEEP:
            self.primitives[key] = name
            self.primitives[call_site(origin.traceback)] = name
            self.seen.add((key, jaxpr))
        return None


def _called_by(name: str, origin: Origin) -> str | None:
    """The steep function of `lax` that was running when this step was traced.

    Called directly, and not through `jax.numpy`, it runs its own derivative rule.
    """
    running = []
    for file, _, function in origin.frames():
        if not file.startswith(JAX_FOLDER):
            break
        if function in STEEP and Path(file).parent.name == "lax":
            running.append(function)
    if running[:1] == [name]:  # The step's own function.
        del running[0]
    return running[-1] if running and name in STEEP[running[-1]] else None
