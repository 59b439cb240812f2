"""Knowing, before a call, which of its arguments the step will delete."""

from collections.abc import Hashable

import jax

from steadyjax._find.trace.internals import donated_inputs
from steadyjax._stop.call import Call


class Donations:
    """A compiled step is asked. Any other is watched on its first call of each kind."""

    def __init__(self) -> None:
        self.known: dict[Hashable, list[int]] = {}

    def expected(self, call: Call) -> list[int]:
        """The positions of the leaves that the call may delete."""
        if (known := self.known.get(call.kind)) is not None:
            return known
        arrays = [i for i, x in enumerate(call.given) if isinstance(x, jax.Array)]
        if not call.is_compiled:
            return arrays
        try:
            jaxpr = call.trace(arrays)
        except Exception:  # If the fault is the step's, the call itself will say so.
            return arrays
        self.known[call.kind] = [arrays[i] for i in donated_inputs(jaxpr)]
        return self.known[call.kind]

    def observe(self, call: Call) -> None:
        known = self.known.get(call.kind, ())
        self.known[call.kind] = sorted({*known, *call.deleted()})
