"""Collect the uses of old JAX in one file."""

from steadyjax._check import guards
from steadyjax._check.guards import Guard
from steadyjax._check.records import Code, Kind, Located, Problem, Use, prefixes


class Ledger:
    def __init__(self) -> None:
        self.uses: list[Use] = []
        self.assigned: set[str] = set()  # As in `jax.tree_map = jax.tree.map`.
        self.raised: list[type[Exception]] = []  # By each use that fails if reached.
        self.refusals: list[type[BaseException]] = []  # By a version test.

    def add(self, code: Code, node: Located, problem: Problem, guard: Guard) -> Use:
        if problem.kind is Kind.GONE:
            if self.assigned.intersection(prefixes(problem.name)):
                guard = guard.excusing(guards.BY_PATCH)
            if not guard.excuse:
                self.raised.append(problem.error)
        use = Use(code.place_of(node), problem, guard.excuse_for(problem), guard.hint)
        if node.lineno not in code.ignored:
            self.uses.append(use)
        return use

    def in_order(self) -> list[Use]:
        return sorted(self.uses, key=lambda use: (use.place, use.problem.name))
