"""What a recorded operation ran: a jitted function, or one compiled ahead of time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
from jax import lax
from jax.extend.core.primitives import jit_p

from steadyjax._find.trace import internals
from steadyjax._stop import arrays, dispatch
from steadyjax._stop.callbacks import in_program

AHEAD_OF_TIME = "it runs a function that was compiled ahead of time"


@dataclass(frozen=True)
class Jitted:
    """An eager operation is one too. Its operands end with the refs that it holds."""

    params: tuple[tuple[str, Any], ...]  # Those of JAX's `jit` primitive.

    @property
    def code(self) -> Any:
        return dict(self.params)["jaxpr"]

    @property
    def donated(self) -> Sequence[bool]:
        return tuple(dict(self.params)["donated_invars"])

    @property
    def output_types(self) -> list[Any]:
        return [variable.aval for variable in self.code.outvars]

    def with_code(self, change: Callable[[Any], Any]) -> "Jitted":
        return Jitted(tuple((dict(self.params) | {"jaxpr": change(self.code)}).items()))

    def run(self, operands: list[Any], spared: list[bool]) -> list[Any]:
        """Again, without deleting the operands that are spared."""
        params, count = dict(self.params), len(self.donated)
        with jax.sharding.use_abstract_mesh(params["ctx_mesh"].abstract_mesh):
            # JAX 0.12.2's compiler can abort at an ordered callback in an inner `jit`.
            is_ordered = any(x.params["ordered"] for x in in_program(self.code))
            if is_ordered and _is_being_traced():
                return self._evaluated(operands)
            if len(operands) > count:
                return list(self._compiled(operands))
            pairs = zip(self.donated, spared, strict=True)
            params["donated_invars"] = tuple(x and not spare for x, spare in pairs)
            return list(jit_p.bind(*operands, **params))

    def _evaluated(self, operands: list[Any]) -> list[Any]:
        """With other refs in place of those that it holds."""
        count = len(self.donated)
        refs = iter(operands[count:])
        run = internals.with_constants(
            self.code, lambda x: next(refs) if isinstance(x, jax.Ref) else x
        )
        return list(run(*operands[:count]))

    @cached_property
    def _compiled(self) -> Callable[[list[Any]], list[Any]]:
        return jax.jit(self._evaluated)


@dataclass(frozen=True)
class Precompiled:
    """It can be run again, but not traced."""

    code: jax.stages.Compiled

    @property
    def donated(self) -> Sequence[bool]:
        return [x.donated for x in jax.tree.leaves(self.code.args_info)]

    @property
    def output_types(self) -> list[Any]:
        return dispatch.output_types(self.code)

    def with_code(self, change: Callable[[Any], Any]) -> "Precompiled":
        return self  # It has no jaxpr to change.

    def run(self, operands: list[Any], spared: list[bool]) -> list[Any]:
        if _is_being_traced():
            raise NotImplementedError(AHEAD_OF_TIME)
        operands = [
            arrays.copies([x])[0]
            if donated and spare and isinstance(x, jax.Array)
            else x
            for x, donated, spare in zip(operands, self.donated, spared, strict=True)
        ]
        args, kwargs = jax.tree.unflatten(self.code.in_tree, operands)
        return jax.tree.leaves(self.code(*args, **kwargs))


def _is_being_traced() -> bool:
    """The operands may not show it, since a step may have none."""
    return isinstance(lax.iota("int32", 1), jax.core.Tracer)
