"""What is deprecated or guarded is a note, unless the guard doesn't help."""

import textwrap
import warnings

import jax
import pytest

from steadyjax._check import installed, problems
from tests.package.check.running import assert_marks, check, notebook, write

PROGRAMS = {
    "old first, then new": """
        try:
            from jax import linear_util as lu  # note
        except ImportError:
            from jax.extend import linear_util as lu
        lu.wrap_init
    """,
    "new first, then old": """
        try:
            each = jax.tree.map
        except AttributeError:
            each = jax.tree_map  # note
        each(abs, [])
    """,
    "a fallback that is gone too": """
        try:
            each = jax.tree_multimap  # note
        except AttributeError:
            each = jax.tree_map  # broken
    """,
    "a fallback after a return": """
        def find():
            try:
                return jax.tree.map
            except AttributeError:
                pass
            return jax.tree_map  # note
        find()
    """,
    "a call in place of a call": """
        def login(): ...
        try:
            from jax.experimental import host_callback  # note
            host_callback.id_print(x)
        except ImportError:
            jax.debug.print("{}", x)
        try:
            jax.tree_map(abs, [])  # note
        except Exception:
            login()
    """,
    "a handler for something other than an old JAX": """
        try:
            params = open("missing")
        except Exception:
            params = jax.tree_map(abs, [])  # broken
        def cached():
            try:
                return jax.device_put(open("missing"))
            except Exception:
                pass
            return jax.tree_map(abs, [])  # broken
        cached()
        try:
            jax.tree.map(abs, [])
        except Exception:
            jax.tree_map(abs, [])  # note
    """,
    "a handler for a missing library": """
        try:
            from not_installed import tree_map
        except ImportError:
            from jax import tree_map  # broken
        try:
            import jax.extend, not_installed
        except (AttributeError, ModuleNotFoundError):
            jax.tree_map  # broken
        def find():
            try:
                return __import__("not_installed").tree_map
            except ImportError:
                pass
            return jax.tree_map  # broken
        find()
    """,
    "a handler for a missing name of JAX's": """
        try:
            import functools, numpy
            from jax.tree import map as tree_map
        except ImportError:
            from jax import tree_map  # note
    """,
    "the wrong exception": """
        try:
            jax.tree_map  # broken
        except (ImportError, ValueError):
            pass
    """,
    "a handler that raises again": """
        try:
            jax.tree_map  # broken
        except Exception:
            raise
    """,
    "a function that is only defined in the try": """
        try:
            def f():
                return jax.tree_map  # broken
        except Exception:
            pass
        f()
    """,
    "a test that wants the error": """
        import pytest
        with pytest.raises(TypeError):
            jnp.clip(x, a_min=0)  # note
        jnp.clip(x, a_min=0)  # broken
    """,
    "tests of something else": """
        import sys
        if sys.version_info >= (3, 0):
            jax.tree_map  # broken
        if hasattr(sys, "argv"):
            jax.tree_map  # broken
        if jax.process_index() == 0:
            jax.tree_map  # broken
    """,
    "for a type checker": """
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            from jax.random import KeyArray  # note
        def f():
            y: jnp.DeviceArray = x  # note
        f()
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_guard_counts_if_the_program_survives(name):
    assert_marks(PROGRAMS[name])


def test_a_name_that_the_file_puts_back():
    program = """
        jax.tree_map = jax.tree.map
        jax.tree_map(abs, [])  # note
        jax.tree_leaves  # broken
        setattr(jax, "tree_leaves", jax.tree.leaves)
        jax.tree_leaves  # note
    """
    assert_marks(program, run=False)  # It would change JAX for the other tests.


@pytest.mark.parametrize(
    ("handler", "mark"),
    [
        ("except AttributeError: pass", "broken"),
        ("except: ...", "broken"),
        ("except Exception: logging.exception('failed')", "broken"),
        ("except AttributeError: warnings.warn('no'); return", "broken"),
        ("except Exception: self._logger.info('failed'); continue", "broken"),
        ("except Exception: import traceback; traceback.print_exc()", "broken"),
        ("except Exception as e: failures.append(e); count += 1", "broken"),
        ("except Exception: print('failed'); return False", "broken"),
        ("except Exception: print('failed'); y = {}", "broken"),
        ("except Exception:\n    if x: print('failed')\n    else: raise", "broken"),
        ("except AttributeError: pass\nexcept Exception: y = 1", "broken"),
        ("except AttributeError: y = None", "note"),
        ("except AttributeError: return False", "note"),
        ("except Exception: print('failed'); y = jax.tree.map(abs, x)", "note"),
        ("except AttributeError: cleanup()", "broken"),
        ("except Exception:\n    if x: y = login()", "note"),
        ("except ImportError: pass\nexcept AttributeError: y = new_one()", "note"),
    ],
)
def test_a_handler_needs_a_fallback(handler, mark):
    block = f"try:\n    y = jax.tree_map(abs, x)  # {mark}\n{handler}\nprint(y)\ny += 1"
    body = textwrap.indent(block, "  ")
    assert_marks(f"\ndef f(self):\n for _ in x:\n{body}", run=False)


@pytest.mark.parametrize(
    ("handler", "later", "mark"),
    [
        ("lu = None", "lu.wrap_init(abs)  # broken", "broken"),
        ("has_lu = False", "lu.wrap_init(abs)  # broken", "broken"),
        ("lu = None", "if lu: lu.wrap_init(abs)", "note"),
        ("has_lu = False", "if has_lu: lu.wrap_init(abs)", "note"),
        ("lu = None", "pass", "note"),
        ("from jax.extend import linear_util as lu", "lu.wrap_init(math.exp)", "note"),
    ],
)
def test_none_is_a_fallback_only_if_the_file_allows_for_it(handler, later, mark):
    attempt = f"try:\n    import math\n    from jax import linear_util as lu  # {mark}"
    rest = f"except ImportError: {handler}\n{later}"
    assert_marks(f"\n{attempt}\n    has_lu = True\n{rest}", run=False)


def test_where_else_a_fallback_may_be():
    program = """
        def after():
            try:
                return jax.tree_map  # note
            except AttributeError:
                pass
            return jax.tree.map
        def nowhere():
            try:
                return jax.tree_map  # broken
            except AttributeError:
                pass
            print("There is none.")
        try:
            try:
                jax.tree_map  # note
            except AttributeError:
                raise
            try:
                jax.tree_map  # broken
            except AttributeError:
                print("The outer fallback never hears of this.")
        except AttributeError:
            each = jax.tree.map
        with contextlib.suppress(AttributeError):
            jax.tree_map  # broken
    """
    assert_marks(program, run=False)


@pytest.mark.parametrize(
    ("handler", "mark"),
    [
        ("HAS_JAX = False", "broken"),
        ("jax = lu = None", "broken"),
        ("import numpy as jnp", "broken"),
        ("from jax.extend import linear_util as lu", "note"),
    ],
)
def test_doing_without_jax_is_no_fallback(handler, mark):
    program = f"""
        try:
            import jax.numpy as jnp
            from jax import linear_util as lu  # {mark}
        except ImportError:
            {handler}
    """
    assert_marks(program, run=False)


def test_a_comment_ignores_its_line_or_its_statement():
    program = """
        jax.tree_map  # steadyjax: ignore
        jax.host_id  # noqa: B018  #steadyjax:ignore, since it is patched
        jax.tree_map, "# steadyjax: ignore"  # broken
        jax.tree_map  # steadyjax: ignored  # broken
        # steadyjax: ignore
        jnp.clip(
            a_min=0,  # steadyjax: ignore
            a_max=1,  # broken
        )
        from jax import (  # steadyjax: ignore
            tree_leaves,
        )
        if jax.tree_map(
            abs, []
        ):  # steadyjax: ignore
            jax.tree_map  # broken
        # steadyjax: ignore
        jax.tree_map  # broken
    """
    assert_marks(program, run=False)
    cell = "!echo it's\n%time jax.tree_map  # steadyjax: ignore\njax.tree_map"
    result = check(write("a.ipynb", notebook("import jax", cell, "\njax.tree_map")))
    assert [use.split()[1] for use in result.broken] == ["2:3:1", "3:2:1"]


def test_a_handler_that_exits_is_no_guard():
    program = """
        import sys
        try:
            jax.tree_map  # broken
        except Exception:
            sys.exit(1)
    """
    assert_marks(program, run=False)


def test_postponed_annotations():
    source = "import jax\ndef f(key: jax.random.KeyArray): ...\n"
    assert check(write("a.py", source)).status == 1
    result = check(write("a.py", f"from __future__ import annotations\n{source}"))
    assert result.status == 0
    assert "a.py:3:12: note: jax.random.KeyArray" in result.out


@pytest.fixture
def deprecated_name(monkeypatch):
    """A name of our own, since JAX goes on to remove whatever it deprecates."""

    def warn(name):
        if name != "fading":
            raise AttributeError(name)
        message = "jax.tree.fading is deprecated; use abs"
        warnings.warn(message, DeprecationWarning, stacklevel=2)
        return abs

    monkeypatch.setattr(jax.tree, "__getattr__", warn, raising=False)
    yield "jax.tree.fading"
    installed.look_up.cache_clear()
    problems.of_name.cache_clear()


def test_a_deprecated_name_is_a_note_in_jaxs_words(deprecated_name):
    result = check(write("a.py", f"import jax\n{deprecated_name}(1)\n"))
    assert result.status == 0
    assert result.out.startswith(
        "a.py:2:1: note: jax.tree.fading is deprecated; use abs\n"
    )


def test_a_function_that_warns_only_when_it_is_called():
    mark = "note" if hasattr(jax, "host_id") else "broken"
    assert_marks(f"jax.host_id()  # {mark}")


@pytest.mark.parametrize(
    ("default", "attempt", "after", "mark"),
    [
        ("HAS = False", "from jax import api; HAS = True", "if HAS: api.f()", "note"),
        ("each = jax.tree.map", "each = jax.tree_map", "each(abs, 1)", "note"),
        ("api = None", "from jax import api", "if api: api.f()", "note"),
        ("api = None", "from jax import api", "api.f()", "broken"),
        ("other = False", "from jax import api", "", "broken"),
        ("total = 0", "total = jax.tree_map(abs, 1)", "print(total)", "broken"),
    ],
)
def test_a_default_before_a_try_is_its_fallback(default, attempt, after, mark):
    source = f"import jax\n{default}\ntry: {attempt}\nexcept Exception: pass\n{after}"
    result = check(write("a.py", source))
    assert result.out.startswith("a.py:3:") and result.status == (mark == "broken")


def test_the_handler_of_a_try_without_jax_has_to_work():
    assert_marks(
        "import numpy\ntry: each = numpy.tree_map\n"
        "except AttributeError: each = jax.tree_map  # broken"
    )


@pytest.mark.parametrize(
    ("user", "status"),
    [
        ("from compat import xmap\ndef f(): return xmap(abs)", 1),
        ("from compat import xmap\nif xmap: xmap(abs)", 0),
        ("from compat import xmap\ndef f(new):\n    if new: return\n    xmap(abs)", 0),
        ("from other import xmap\nxmap(abs)", 0),
    ],
)
def test_none_is_no_fallback_for_another_file_that_calls_it(user, status):
    attempt = "try: from jax.experimental.maps import xmap"
    write("compat.py", f"{attempt}\nexcept ImportError: xmap = None")
    write("other.py", "xmap = map")
    write("main.py", user)
    assert check(".").status == status
