"""A test of JAX's version or features is evaluated. Python has the last word."""

import re
import textwrap

import jax
import pytest

from steadyjax._check import probes
from tests.package.check.running import PRELUDE, assert_marks, check, notebook, write

DEFINITIONS = """
import functools, importlib.metadata, importlib.util, inspect, os, sys
import jaxlib
from jax import __version__ as text
from packaging import version
from packaging.specifiers import SpecifierSet
from packaging.version import Version
OLDEST = (0, 4, 26)
DEBUG = False
IS_OLD: bool = jax.__version_info__ < OLDEST
major, minor, *_ = map(int, jax.__version__.split("."))
old_map = getattr(jax, "tree_map", None)
@functools.cache
def at_least(*wanted):
    "A docstring."
    have = jax.__version_info__
    return have >= wanted
"""
DECIDED = [
    "jax.__version_info__ >= (0, 4, 0)",
    "jax.version.__version_info__[:2] == (0, 4)",
    "(0, 4) <= jax.__version_info__ < (0, 11)",
    "jax.__version__ >= '0.4.26'",  # False, as strings are compared.
    "text.startswith(('0.3.', '0.4.'))",
    "tuple(map(int, jaxlib.__version__.split('.')[:2])) < (0, 4)",
    "[int(p) for p in text.split('.') if p.isdigit()] > [0, 4]",
    "tuple(int(p) for p in text.split('.')[:3]) >= OLDEST",
    "version.parse(jax.__version__) >= version.parse('0.4.36.dev')",
    "Version(importlib.metadata.version('jax')).release < (0, 5)",
    "Version(text).minor > 4",
    "jax.__version__ in SpecifierSet('>=0.4.26')",
    "Version(text) in SpecifierSet('>=0.4, <0.5')",
    "SpecifierSet('==0.4.*').contains(text, prereleases=True)",
    "SpecifierSet('~=0.4').contains(text)",
    "IS_OLD",
    "(major, minor) > (0, 4)",
    "at_least(0, 4, 26)",
    "at_least(9)",
    "IS_OLD and len(sys.argv) > 0",
    "len(sys.argv) > 0 or not IS_OLD",
    "hasattr(jax, 'tree')",
    "hasattr(jax, 'tree_map')",
    "hasattr(jax.core, 'Effect')",  # It is deprecated in 0.10.2, and gone after.
    "hasattr(jax.Array, 'device_buffers2')",
    "'tree' in dir(jax)",
    "'tree_map' in dir(jax)",
    "'Effect' not in dir(jax.core)",
    "old_map is None",
    "getattr(jax, '__version_info__', (0,)) < OLDEST",
    "importlib.util.find_spec('jax.experimental.maps')",
    "'check_vma' in inspect.signature(jax.shard_map).parameters",
]
UNDECIDED = {
    "DEBUG": "",
    "DEBUG and not IS_OLD": "",
    "not IS_OLD and os.environ.get('FAST')": "",
    "sys.version_info >= (3, 0)": "",
    "jax.config.jax_enable_x64": "",
    "jax.device_count() > 1": "",
    "list(map(jax.devices, [text]))": "",
    "hasattr(jax.typeof(x), 'vma')": "",
    "hasattr(jax.grad, 'cache')": "",
    "hasattr(jax.experimental, 'ode')": "",  # Only if something has imported it.
    "'ode' in dir(jax.experimental)": "",
    "'tree' in dir()": "",
    "'1.0' in SpecifierSet('>=0.4')": "",
    "text in SpecifierSet('===0.4')": "",
    "jax.__version_info__ > '0.4'": "",
    "importlib.metadata.version('numpy') > '1'": "",
    "IS_NEW": "from compat import IS_NEW",
    "MIN_JAX_VERSION < (0, 4)": "from compat import MIN_JAX_VERSION",
    "JAX_VERSION < (0, 4)": "JAX_VERSION = read_pin()",
    "args.jax_version < (0, 4)": "args = parse()",
    "JAX_VERSION == '0.4'": "from compat import JAX_VERSION",
    "JAX_VERSION > (major, minor)": "from compat import JAX_VERSION",
    "module_version('flax') < (0, 4)": "from compat import module_version",
    "is_old(text)": "def is_old(v):\n    while True: pass",
    "IS_OLD": "def force():\n    global IS_OLD\n    IS_OLD = True",
    "old": "old = None\nif x: old = not IS_OLD",
    "wanted": "wanted = IS_OLD",  # It is also the name of a parameter.
    "at_least(9)": "from compat import at_least",
    "a": "a = b or b\nb = a or a",
}


def broken_branches(test, definitions=""):
    branches = f"if {test}:\n    jax.tree_map\nelse:\n    jax.tree_leaves\n"
    result = check(write("a.py", f"{PRELUDE}{DEFINITIONS}{definitions}\n{branches}"))
    assert (result.status, "note:" in result.out) == (1, False)
    return [use.split()[1] for use in result.broken]


@pytest.mark.filterwarnings("ignore:jax.core.Effect")
@pytest.mark.parametrize("test", DECIDED)
def test_only_the_branch_that_runs_counts(test):
    names = {}
    exec(PRELUDE + DEFINITIONS, names)
    runs = "jax.tree_map" if eval(test, names) else "jax.tree_leaves"
    assert broken_branches(test) == [runs]


@pytest.mark.parametrize("test", UNDECIDED)
def test_both_branches_of_any_other_test_have_to_work(test):
    assert broken_branches(test, UNDECIDED[test]) == ["jax.tree_map", "jax.tree_leaves"]


@pytest.mark.parametrize(
    "version", ["module_version(jax)", "utils.module_version('jax')", "JAX_VERSION"]
)
def test_a_version_from_another_file(version):
    imports = "from . import JAX_VERSION, utils\nfrom nk.utils import module_version"
    assert broken_branches(f"{version} >= (0, 4, 26)", imports) == ["jax.tree_map"]
    assert broken_branches(f"{version} < (0, 6)", imports) == ["jax.tree_leaves"]


def test_a_version_test_that_is_not_evaluated_says_so():
    source = "import jax\nif version_of('jax') < (0, 4):\n    jax.api\njax.api"
    inside, outside = re.findall("a.py:.*", check(write("a.py", source)).out)
    assert inside.endswith("end the line with `# steadyjax: ignore`")
    assert "ignore" not in outside


PROGRAMS = {
    "expressions": """
        jax.tree_map if jax.__version_info__ < (0, 4) else None
        jax.tree_map if jax.__version_info__ > (0, 4) else None  # broken
        hasattr(jax, "tree_map") and jax.tree_map
        hasattr(jax, "tree") and jax.tree_map  # broken
        getattr(jax, "tree", None) or jax.tree_map
    """,
    "elif": """
        if jax.__version_info__ < (0, 3):
            jax.tree_multimap
        elif jax.__version_info__ < (9,):
            jax.tree_map  # broken
        else:
            jax.tree_leaves
    """,
    "an early return": """
        def taken():
            if jax.__version_info__ >= (0, 4):
                return jax.tree.map
            return jax.tree_map
        def not_taken():
            if jax.__version_info__ < (0, 4):
                return jax.tree_multimap
            return jax.tree_map  # broken
        def sometimes():
            if x > 0:
                if jax.__version_info__ >= (0, 4):
                    return jax.tree.map
            return jax.tree_map  # broken
        taken(), not_taken()
        sometimes()
    """,
    "an alias comes from the branch that runs": """
        if jax.__version_info__ >= (0, 4):
            import jax.numpy as xp
        else:
            import numpy as xp
        xp.clip(1, a_min=0, a_max=2)  # broken
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_ways_to_branch(name):
    assert_marks(PROGRAMS[name])


@pytest.mark.parametrize("stop", ["raise RuntimeError('Too new')", "sys.exit(1)"])
def test_code_after_a_version_test_that_stops_a_function(stop):
    program = f"""
        import sys
        def refuses():
            if jax.__version_info__ >= (0, 5):
                {stop}
            return jax.tree_map
        def goes_on():
            if jax.__version_info__ < (0, 5):
                {stop}
            return jax.tree_map  # broken
        try:
            refuses()
        except (RuntimeError, SystemExit):
            pass
        goes_on()
    """
    assert_marks(program)


@pytest.mark.parametrize(
    "program",
    [
        "if not IS_OLD: raise RuntimeError\njax.tree_map",
        "if not IS_OLD: sys.exit()\ndef f(): jax.tree_map",
        "if IS_OLD: jax.tree_map\nelse: raise RuntimeError",
        "def f():\n    if not IS_OLD: raise RuntimeError\n    jax.tree_map\nf()",
        (
            "try: from jax import linear_util\nexcept ImportError: OK = False\n"
            "else: OK = True\nif not OK: sys.exit(1)"
        ),
        (
            "def main():\n    if not IS_OLD: sys.exit(1)\n    jax.tree_map\n"
            "try: main()\nexcept Exception: pass"
        ),
    ],
)
def test_a_file_that_refuses_this_jax_is_checked_in_full(program):
    result = check(write("a.py", PRELUDE + DEFINITIONS + program))
    assert (result.status, len(result.broken)) == (1, 1)
    assert "This file stops on the installed JAX" in result.out


def test_the_handler_of_a_version_tests_error_has_to_work():
    program = """
        def f():
            try:
                if jax.__version_info__ >= (0, 5):
                    raise ImportError
                jax.tree_leaves
            except ImportError:
                jax.tree_map  # broken
        f()
    """
    assert_marks(program)


def test_a_later_cell_uses_the_test():
    use = "if IS_OLD:\n    jax.tree_map"
    assert check(write("a.ipynb", notebook(PRELUDE + DEFINITIONS, use))).status == 0


def test_a_name_that_is_put_back_if_it_is_missing():
    program = f"""
        import jax
        if not hasattr(jax, "tree_map"):
            jax.tree_map = jax.tree.map
        if jax.__version__ != "{jax.__version__}":
            jax.tree_leaves = jax.tree.leaves
        jax.tree_map, jax.tree_leaves
    """
    result = check(write("a.py", textwrap.dedent(program)))
    assert result.broken == ["a.py:7:15 jax.tree_leaves"]


@pytest.mark.parametrize("sign", ["<", "<=", "==", "!=", ">=", ">", "~="])
def test_specifiers_match_as_in_packaging(sign):
    from packaging.specifiers import SpecifierSet

    texts = ["0.4.9", "0.4.10", "0.5", "0.5.0", "0.5.0.1", "0.10.2", "1.0"]
    stars = ["0.*", "0.5.*", "0.5.0.*"] if sign in ("==", "!=") else []
    for bound in [*texts, *stars, "0.5.0.dev1", "0.5.0rc1"]:
        ours, theirs = probes.SpecifierSet(sign + bound), SpecifierSet(sign + bound)
        assert [t in ours for t in texts] == [t in theirs for t in texts], bound


def test_versions_are_ordered_as_packaging_orders_them():
    from packaging.version import Version

    texts = [
        "0.4.9",
        "0.4.10",
        "0.5",
        "0.5.0",
        "0.5.0.1",
        "0.5.0.dev1",
        "0.10.0rc1",
        "1",
    ]
    for a in texts:
        for b in texts:
            assert (probes.parse(a) < probes.parse(b)) == (Version(a) < Version(b))
