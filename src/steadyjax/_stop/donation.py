"""Knowing, before a call, which of its arguments the step will delete."""

from collections.abc import Hashable
from typing import Any

import jax

from steadyjax._stop.call import Call


class Donations:
    """A compiled step is asked. Any other is watched on its first call of each kind."""

    def __init__(self) -> None:
        self.known: dict[Hashable, list[int]] = {}
        self.kind: Hashable = None

    def expected(self, call: Call) -> list[int]:
        """The positions of the leaves that the call may delete."""
        # An array that has to move to other devices survives, so shardings count.
        self.kind = hash(call.structure), *call.layouts
        positions = self.known.get(self.kind)
        if positions is not None:
            return positions
        arrays = [i for i, x in enumerate(call.given) if isinstance(x, jax.Array)]
        if not call.is_compiled:
            return arrays
        try:
            positions = self.known[self.kind] = _declared(call, arrays)
        except Exception:  # If the fault is the step's, the call itself will say so.
            return arrays
        return positions

    def observe(self, call: Call) -> None:
        """Take note of what the call that was last expected has deleted."""
        self.known[self.kind] = sorted(
            {*self.known.get(self.kind, ()), *call.deleted()}
        )


def _declared(call: Call, positions: list[int]) -> list[int]:
    """Those of the arrays that the step's trace donates, or uses to make a donation."""

    def flat_step(*tracers: Any) -> None:
        leaves = list(call.given)
        for position, tracer in zip(positions, tracers, strict=True):
            leaves[position] = tracer
        call.with_leaves(leaves).apply(call.function)

    jaxpr = jax.make_jaxpr(flat_step)(*(call.given[i] for i in positions)).jaxpr
    donated: set[int] = set()
    for eqn in reversed(jaxpr.eqns):
        if donated.isdisjoint(map(id, eqn.outvars)):
            flags = eqn.params.get("donated_invars", ())
            donated.update(id(v) for v, f in zip(eqn.invars, flags, strict=False) if f)
        else:
            donated.update(map(id, eqn.invars))
    return [i for i, v in zip(positions, jaxpr.invars, strict=True) if id(v) in donated]
