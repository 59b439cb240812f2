"""Knowing, before a call, what it will delete and whether it has to be recorded."""

from collections.abc import Hashable
from typing import NamedTuple

import jax

from steadyjax._find.trace.internals import donated_inputs, refs_in
from steadyjax._stop import callbacks
from steadyjax._stop.call import Call


class Plan(NamedTuple):
    donated: list[int]  # The positions of the leaves that the call may delete.
    is_recorded: bool  # Whether to call the step again would change anything.


class Plans:
    """A compiled step is asked. Any other is watched on its first call of each kind."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Plan] = {}

    def __getitem__(self, call: Call) -> Plan:
        if (known := self.known.get(call.kind)) is not None:
            return known
        arrays = [i for i, x in enumerate(call.given) if isinstance(x, jax.Array)]
        if not call.is_compiled:
            return Plan(arrays, is_recorded=True)
        try:
            jaxpr = call.trace(arrays)
        except Exception:  # If the fault is the step's, the call itself will say so.
            return Plan(arrays, is_recorded=False)
        self.known[call.kind] = Plan(
            [arrays[i] for i in donated_inputs(jaxpr)],
            is_recorded=bool(callbacks.in_program(jaxpr) or refs_in(jaxpr)),
        )
        return self.known[call.kind]

    def observe(self, call: Call) -> None:
        known = self.known[call.kind].donated if call.kind in self.known else ()
        donated = sorted({*known, *call.deleted()})
        self.known[call.kind] = Plan(donated, is_recorded=call.recording is not None)
