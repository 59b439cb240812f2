"""A flag is followed to where it is set. Running the program says which way it goes."""

import runpy
import sys
import textwrap
from pathlib import Path

import pytest

from tests.package.check.running import check, notebook, write

BOTH = ["jax.tree_map", "jax.tree_leaves"]
BRANCHES = "\nif {}:\n    jax.tree_map\nelse:\n    jax.tree_leaves\n"
NEW = "jax.__version_info__ >= (0, 4, 26)"
OLD = "jax.__version_info__ < (0, 4, 26)"
TRY = "try:\n    {}\n    FLAG = True\nexcept {}:\n    FLAG = False"
SET_IN_IF = f"FLAG = False\nif {NEW}:\n    FLAG = True\n"

DECIDED = [
    f"if {NEW}:\n    FLAG = True\nelse:\n    FLAG = False",
    f"if {OLD}: FLAG = 1\nelif {NEW}: FLAG = 0\nelse: FLAG = 2",
    SET_IN_IF,
    f"FLAG = None\nif {OLD}:\n    FLAG = True",
    f"FLAG = True if {OLD} else False",
    f"def f(): return FLAG\n{SET_IN_IF}",
    TRY.format("from jax.extend import core", "ImportError"),
    TRY.format("import jax.extend.core", "ImportError"),
    TRY.format("from jax import linear_util", "ImportError"),
    TRY.format("import jax.experimental.maps as maps", "Exception"),
    TRY.format("jax.tree.map", "AttributeError"),
    TRY.format("each = jax.tree_multimap", "AttributeError"),
    "try: from jax import tree\nexcept ImportError: FLAG = False\nelse: FLAG = True",
    "try: from jax import api\nexcept ImportError: FLAG = False\nelse: FLAG = True",
    f"try:\n    import jax\n    FLAG = {OLD}\nexcept ImportError:\n    FLAG = True",
    "FLAG = False\ntry:\n    import jax.api\n    FLAG = True\nexcept ImportError: pass",
    *(
        f"def has():\n    try:\n        import jax.{name}\n        return True\n"
        "    except ImportError:\n        return False\nFLAG = has()"
        for name in ("extend", "api")
    ),
    f"def new():\n    if {OLD}:\n        return False\n    return True\nFLAG = new()",
    "import operator\nFLAG = operator.lt(jax.__version_info__, (0, 5))",
    "import operator\nSIGNS = {'<': operator.lt, '>=': operator.ge}\n"
    "def is_jax(sign, bound): return SIGNS[sign](jax.__version_info__, bound)\n"
    "FLAG = is_jax('>=', (0, 5))",
    "import re\nFLAG = int(re.findall('[0-9]+', jax.__version__)[1]) > 4",
]
UNDECIDED = [
    "if len(sys.argv): FLAG = True\nelse: FLAG = False",
    f"DEBUG = False\nif {NEW}: FLAG = DEBUG\nelse: FLAG = True",
    f"{SET_IN_IF}if sys.argv: FLAG = False",
    f"{SET_IN_IF}FLAG = False",
    f"OPTIONS = {{'new': {NEW}}}\nOPTIONS.update(load())\nFLAG = OPTIONS['new']",
    f"{SET_IN_IF}FLAG &= wanted()",
    f"{SET_IN_IF}for FLAG in flags: pass",
    f"{SET_IN_IF}from settings import *",
    f"{SET_IN_IF}def force():\n    global FLAG\n    FLAG = False",
    f"FLAG = False\ndef f():\n    global FLAG\n    if {NEW}: FLAG = True",
    f"FLAG = False\nprint(FLAG)\nif {NEW}: FLAG = True",
    f"def f(): return FLAG\nFLAG = False\nf()\nif {NEW}: FLAG = True",
    TRY.format("import optree", "ImportError"),
    TRY.format("import jax.extend, optree", "ImportError"),
    TRY.format("jax.devices('gpu')", "Exception"),
    TRY.format("jax.config.jax_enable_x64", "AttributeError"),
    "def f():\n    try: import optree\n    except: return 0\n    return 1\nFLAG = f()",
    f"DEBUG = 0\ndef f():\n    if DEBUG: return False\n    return {NEW}\nFLAG = f()",
]


def reported(main="main.py"):
    return [use.split()[1] for use in check(".").broken if use.startswith(main)]


def assert_decided(start, test, main="main.py"):
    """Of two branches with a removed name, only the one that fails is reported."""
    write(main, f"import jax\n{start}{BRANCHES.format(test)}")
    found = reported(main)
    modules = set(sys.modules)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(AttributeError) as error:
        patch.syspath_prepend(Path.cwd())
        runpy.run_module(main.removesuffix(".py").replace("/", "."))
    for name in set(sys.modules) - modules:
        if name.partition(".")[0] in ("compat", "pkg"):
            del sys.modules[name]
    assert found == [name for name in BOTH if name[4:] in str(error.value)]


def assert_undecided(start, test):
    write("main.py", f"import jax, sys\n{start}{BRANCHES.format(test)}")
    assert reported() == BOTH


@pytest.mark.parametrize("start", DECIDED)
def test_a_flag_that_jax_decides(start):
    assert_decided(start, "FLAG")
    assert_decided(start, "not FLAG")
    write("compat.py", f"import jax\n{start}")
    assert_decided("from compat import FLAG", "FLAG")


@pytest.mark.parametrize("start", UNDECIDED)
def test_a_flag_that_something_else_may_change(start):
    assert_undecided(start, "FLAG")
    write("compat.py", f"import jax, sys\n{start}")
    assert_undecided("from compat import FLAG", "FLAG")


def test_a_flag_in_a_function():
    body = textwrap.indent(SET_IN_IF + BRANCHES.format("FLAG"), "    ")
    write("main.py", f"import jax\ndef f():\n{body}")
    assert reported() == ["jax.tree_map"]
    write("main.py", f"import jax\ndef f():\n{body}\n    FLAG = False")
    assert reported() == BOTH


def test_code_that_a_broken_import_turns_off_has_to_work():
    start = TRY.format("import jax\n    from jax import api", "ImportError")
    write("main.py", start + BRANCHES.format("FLAG"))
    assert reported() == ["jax.api", *BOTH]


@pytest.mark.parametrize("body", [f"FLAG = {NEW}", f"FLAG: bool = {OLD}", SET_IN_IF])
def test_a_class_attribute(body):
    start = f"class Compat:\n{textwrap.indent(body, '    ')}"
    assert_decided(start, "Compat.FLAG")
    assert_decided(start, "not Compat.FLAG")


@pytest.mark.parametrize(
    "start",
    [
        "class Compat: FLAG = True",
        f"class Compat(enum.Enum): FLAG = {OLD}",
        f"@configurable\nclass Compat: FLAG = {NEW}",
        f"class Compat: FLAG = {NEW}\nCompat.FLAG = False",
        f"class Compat: FLAG = {NEW}\nsetattr(Compat, 'FLAG', False)",
        f"class Compat: FLAG = {NEW}\nCompat = load()",
        f"class Compat:\n    FLAG = {NEW}\n    def force(cls): cls.FLAG = False",
    ],
)
def test_a_class_attribute_that_may_change(start):
    assert_undecided(start, "Compat.FLAG")


def model(*members, head="class Model:"):
    return "\n".join([head, *(textwrap.indent(each, "    ") for each in members), ""])


def method(name, body):
    return f"def {name}(self, wanted=True):\n{textwrap.indent(body, '    ')}"


USE = method("use", BRANCHES.format("self.FLAG"))
ON_SELF = SET_IN_IF.replace("FLAG", "self.FLAG")
CALL = USE.replace("FLAG", "FLAG()")
IN_TRY = TRY.format("import {}", "ImportError").replace("FLAG", "self.FLAG")
IN_INIT = method("__init__", f"self.FLAG = {NEW}")
POST_INIT = IN_INIT.replace("__init__", "__post_init__")
FROZEN = method("__post_init__", f"object.__setattr__(self, 'FLAG', {NEW})")
DATA = "from dataclasses import dataclass, field\n@dataclass\nclass Model:"
LAZILY = f"if self.FLAG is None: self.FLAG = {NEW}"
LAZY_USE = method("use", LAZILY + BRANCHES.format("self.FLAG"))


@pytest.mark.parametrize(
    "start",
    [
        model(f"FLAG = {NEW}", USE),
        model(f"FLAG: bool = {OLD}", USE),
        model(SET_IN_IF, USE),
        model(f"FLAG: typing.ClassVar = {OLD}", USE, head="class Model(dict):"),
        model(f"FLAG = {NEW}", "@classmethod", USE.replace("self", "cls")),
        model(IN_INIT, USE),
        model("@classmethod", IN_INIT.replace("self", "cls"), USE),
        model(method("__init__", IN_TRY.format("jax.extend")), USE),
        model(method("__init__", IN_TRY.format("jax.api")), USE),
        model("@property", f"def FLAG(self): return {OLD}", USE),
        model("@staticmethod", f"def FLAG(): return {NEW}", CALL),
        model(f"def FLAG(self): return {OLD}", CALL),
        model(method("__init__", f"self.FLAG: bool = {OLD}"), USE),
        model(method("__init__", ON_SELF), USE),
        model(IN_INIT, head="class Base:") + model(USE, head="class Model(Base):"),
        model(IN_INIT, head="class Other:") + model(IN_INIT, USE),
        f"FLAG = {OLD}\n" + model(method("__init__", "self.FLAG = not FLAG"), USE),
        model("FLAG: bool = field(init=False)", POST_INIT, USE, head=DATA),
        model("FLAG: bool = False", POST_INIT, USE, head=DATA),
        model(f"FLAG: bool = field(init=False, default={OLD})", USE, head=DATA),
        model(FROZEN, USE, head=DATA.replace("@dataclass", "@dataclass(frozen=True)")),
        model("FLAG: bool", IN_INIT, USE, head="class Model(dict):"),
        model("FLAG: bool", IN_INIT, USE),
    ],
)
def test_a_flag_on_self(start):
    write("copied.py", f"import jax\n{model(method('f', 'return self.FLAG'))}")
    write("main.py", f"import jax, typing\n{start}Model().use()")
    with pytest.raises(AttributeError) as error:
        runpy.run_path("main.py")
    assert reported() == [name for name in BOTH if name[4:] in str(error.value)]


@pytest.mark.parametrize(
    "start",
    [
        model(method("__init__", "self.FLAG = True"), USE),
        model(method("__init__", f"self.FLAG = wanted and {NEW}"), USE),
        model(method("__init__", ON_SELF.replace("\nif", "\nself.use()\nif")), USE),
        model(IN_INIT, method("force", "self.FLAG = False"), USE),
        model(IN_INIT, method("set", "self.__dict__.update(wanted)"), USE),
        model(IN_INIT, method("set", "vars(self).update(wanted)"), USE),
        model(IN_INIT, method("set", "setattr(self, wanted, False)"), USE),
        model(IN_INIT, method("set", "object.__setattr__(self, 'FLAG', 0)"), USE),
        model(f"FLAG = {NEW}", "def set(cls): cls.FLAG = False", USE),
        model(f"def FLAG(self): return not hasattr(self, 'old') and {NEW}", CALL),
        model(f"def FLAG(self): return getattr(self, 'new', {NEW})", CALL),
        model(f"def FLAG(self): return not self and {NEW}", CALL),
        model("@configurable", f"def FLAG(self): return {NEW}", CALL),
        model("FLAG = False", method("enable", f"self.FLAG = {NEW}"), USE),
        model(f"FLAG: bool = {NEW}", USE, head="@dataclass\nclass Model:"),
        model(f"FLAG: bool = {NEW}", USE, head="class Model(nn.Module):"),
        f"FLAG = {NEW}\n" + model(USE, head="class Model(Base):"),
        model("FLAG: bool = None", method("__post_init__", LAZILY), USE, head=DATA),
        model("FLAG: bool = None", LAZY_USE, head=DATA),
        model("FLAG = None", method("prepare", LAZILY), USE),
        model("FLAG = None", LAZY_USE, method("force", "self.FLAG = False")),
        model(method("__init__", "self.FLAG = wanted"), LAZY_USE),
        model("FLAG = None", IN_INIT, USE),
        model(method("detect", ON_SELF), "def __getattr__(self, _): pass", USE),
        model(
            "FLAG: bool = False",
            POST_INIT.replace("\n", "\n    if wanted: return\n"),
            USE,
            head=DATA,
        ),
    ],
)
def test_a_flag_on_self_that_jax_does_not_decide(start):
    write("main.py", f"import jax\n{start}")
    assert reported() == BOTH


@pytest.mark.parametrize("member", [IN_INIT, f"FLAG = {NEW}", SET_IN_IF])
@pytest.mark.parametrize(
    "change",
    [
        model("FLAG = False", head="class Child(Parent):"),
        model(method("__init__", "self.FLAG = False"), head="class Child(Parent):"),
        model("@property", method("FLAG", "return 0"), head="class Child(Parent):"),
        "load().FLAG = False",
        "setattr(load(), 'FLAG', False)",
    ],
)
def test_a_flag_on_self_that_is_overridden(member, change):
    start = f"import jax\n{model(member, USE)}"
    write("main.py", start)
    assert reported() == ["jax.tree_map"]
    write("main.py", start + change)
    assert reported() == BOTH
    write("main.py", start)
    write("other.py", change)
    assert reported() == BOTH


@pytest.mark.parametrize(
    "member", [IN_INIT, method("__init__", ON_SELF), f"FLAG = {NEW}", "FLAG = True"]
)
@pytest.mark.parametrize(
    ("start", "base"),
    [
        ("from compat import Base", "Base"),
        ("import compat", "compat.Base[int]"),
        ("from pkg import Middle", "dict, Middle"),
    ],
)
def test_a_flag_that_is_inherited_from_another_file(start, base, member):
    write("compat.py", f"import jax\n{model(member, head='class Base(list):')}")
    write("pkg/__init__.py", "import compat\nclass Middle(compat.Base): pass")
    write("main.py", f"import jax\n{start}\n{model(USE, head=f'class Model({base}):')}")
    assert reported() == (["jax.tree_map"] if NEW in member else BOTH)
    write("other.py", model("FLAG = False", head="class Child(Model):"))
    assert reported() == BOTH


FIELD = model(f"FLAG: bool = {NEW}", head=DATA)
TUPLE = "import typing\nclass Model(typing.NamedTuple):"


@pytest.mark.parametrize(
    "start",
    [
        f"{model(IN_INIT)}features = Model()",
        f"{model(f'FLAG = {OLD}')}features = Model()",
        model("@property", f"def FLAG(self): return {NEW}") + "features = Model()",
        f"{FIELD}features = Model()",
        f"import types\nfeatures = types.SimpleNamespace(FLAG={NEW})",
        f"{FIELD}features = Model(FLAG={OLD})",
        f"{model('FLAG: bool', head=TUPLE)}features = Model(FLAG={NEW})",
        model(f"FLAG: bool = field(default_factory=lambda: {NEW})", head=DATA)
        + "features = Model()",
    ],
)
def test_a_flag_on_an_object(start):
    assert_decided(start, "features.FLAG")
    write("compat.py", f"import jax\n{start}")
    assert_decided("from compat import features", "not features.FLAG")
    for change in "options.FLAG = False", "setattr(options, key, False)":
        write("other.py", f"def force(options, key): {change}")
        assert reported() == BOTH


@pytest.mark.parametrize(
    "call", ["Model(False)", "Model(FLAG=False)", "Model(**options)", "load(Model)"]
)
def test_a_field_that_its_caller_may_set(call):
    assert_undecided(f"{FIELD}features = {call}", "features.FLAG")


def test_an_object_may_compare_in_its_own_way():
    start = model("def __eq__(self, other): return True")
    assert_undecided(start, "jax.__version__ == Model()")


@pytest.mark.parametrize(
    "start",
    [
        model("FLAG = None", LAZY_USE),
        model("FLAG = None", "@classmethod", LAZY_USE.replace("self", "cls")),
        model(method("__init__", "self.FLAG = None"), LAZY_USE),
        model(
            "FLAG = None",
            f"def has(self):\n    {LAZILY}\n    return self.FLAG",
            USE.replace("FLAG", "has()"),
        ),
    ],
)
def test_a_flag_on_self_that_is_set_on_first_use(start):
    write("main.py", f"import jax\n{start}Model().use()")
    with pytest.raises(AttributeError, match="tree_map"):
        runpy.run_path("main.py")
    assert reported() == ["jax.tree_map"]
    write("other.py", "def peek(model): return model.FLAG")
    assert reported() == BOTH


def test_a_helper_may_keep_its_answer():
    helper = f"def has():\n    global FLAG\n    {LAZILY}\n    return FLAG"
    start = "FLAG = None\n" + helper.replace("self.", "")
    assert_decided(start, "has()")
    assert_undecided(start, "FLAG")
    write("compat.py", f"import jax\n{start}")
    assert_undecided("from compat import FLAG", "FLAG")


@pytest.mark.parametrize("body", ["pass", f"FLAG = {OLD}"])
def test_a_flag_on_a_class_with_a_base(body):
    write("compat.py", f"import jax\n{model(f'FLAG = {NEW}')}")
    start = "import compat\n" + model(body, head="class Child(compat.Model):")
    assert_decided(start, "Child.FLAG")
    assert_undecided(f"{start}Child.FLAG = False", "Child.FLAG")
    assert_undecided(start.replace("Model", "Model, dict"), "Child.FLAG")
    assert_undecided(model(body, head="class Child(Child):"), "Child.FLAG")


def test_a_class_may_keep_its_answer():
    helper = f"def has(self):\n    {LAZILY}\n    return self.FLAG"
    start = model("FLAG = None", "@classmethod", helper.replace("self", "cls"))
    write("compat.py", f"import jax\n{start}")
    assert_decided("from compat import Model", "Model.has()")
    assert_undecided(start, "Model().FLAG")
    assert_undecided("from compat import Model", "Model().FLAG")
    write("main.py", f"import jax, compat\n{model(USE, head='class A(compat.Model):')}")
    assert reported() == BOTH


def test_a_star_from_the_standard_library_replaces_no_flag():
    write("compat.py", f"import jax\nFLAG = {NEW}\nfrom typing import *")
    assert_decided("from compat import *\nfrom math import *", "FLAG")


@pytest.mark.parametrize(
    "skipped",
    [
        "@pytest.mark.skipif({}, reason='')\ndef test(): jax.tree_map",
        "@pytest.mark.skipif({}, reason='')\nclass T:\n    def test(_): jax.tree_map",
        "@unittest.skipIf({}, '')\ndef test(): jax.tree_map",
        "@unittest.skipUnless(not ({}), '')\ndef test(): jax.tree_map",
        "def test():\n    if {}: pytest.skip()\n    jax.tree_map",
        "def test(self):\n    if {}: self.skipTest('')\n    jax.tree_map",
    ],
)
@pytest.mark.parametrize("when", [NEW, OLD, "sys.argv"])
def test_a_test_that_this_jax_skips(skipped, when):
    code = f"import jax\n{skipped.format(when)}\ndef test_other(): jax.tree_leaves"
    write("main.py", code)
    assert reported() == (["jax.tree_leaves"] if when == NEW else BOTH)


COMPAT = f"""
import jax
from packaging import version
FLAG = {NEW}
DEBUG = False
JAX_VERSION = tuple(map(int, jax.__version__.split(".")[:3]))
def at_least(text):
    return version.parse(jax.__version__) >= version.parse(text)
class Compat:
    IS_OLD = not FLAG
"""


@pytest.mark.parametrize(
    ("start", "test"),
    [
        ("from compat import FLAG as IS_NEW", "IS_NEW"),
        ("from compat import JAX_VERSION", "JAX_VERSION[:2] < (0, 5)"),
        ("from compat import at_least", "at_least('0.4.26')"),
        ("from compat import Compat", "Compat.IS_OLD"),
        ("import compat", "compat.FLAG"),
        ("import pkg.compat", "pkg.compat.JAX_VERSION < (0, 5)"),
        ("from pkg.compat import FLAG", "FLAG"),
        ("from pkg import FLAG", "FLAG"),
        ("from compat import *", "FLAG"),
        ("from .compat import *", "FLAG"),
        ("from .compat import FLAG", "FLAG"),
        ("from . import compat", "compat.FLAG"),
    ],
)
def test_another_file(start, test):
    main = "pkg/main.py" if "from ." in start else "main.py"
    write("compat.py", COMPAT)
    write("pkg/compat.py", COMPAT)
    write("pkg/__init__.py", "from .compat import FLAG")
    assert_decided(start, test, main)
    assert_decided(start, f"not ({test})", main)


@pytest.mark.parametrize(
    ("files", "test"),
    [
        ({}, "compat.DEBUG"),
        ({}, "compat.MISSING"),
        ({"settings.py": "import compat\ncompat.FLAG = False"}, "compat.FLAG"),
        ({"src/compat.py": "FLAG = False"}, "compat.FLAG"),
        ({"compat.py": "JAX_VERSION = (0, 4, 1)"}, "compat.JAX_VERSION < (0, 5)"),
        ({"compat.py": "def"}, "compat.FLAG"),
        (
            {
                "compat.py": "from other import FLAG",
                "other.py": "from compat import FLAG",
            },
            "compat.FLAG",
        ),
    ],
)
def test_another_file_that_decides_nothing(files, test):
    for name, text in {"compat.py": COMPAT, **files}.items():
        write(name, text)
    assert_undecided("import compat", test)


def test_either_of_two_stars_may_bring_a_flag():
    write("compat.py", COMPAT)
    write("settings.py", "FLAG = False")
    assert_undecided("from compat import *\nfrom settings import *", "FLAG")


def test_an_unrelated_attribute_of_the_same_name_leaves_a_flag_decided():
    write("compat.py", COMPAT)
    write("other.py", "import options\noptions.FLAG = False")
    assert_decided("import compat", "compat.FLAG")


def test_another_file_is_found_from_a_file_that_is_named_and_is_not_run():
    write("src/pkg/compat.py", f"{COMPAT}\nopen('ran', 'w')")
    use = "import jax\nfrom pkg.compat import FLAG\nif not FLAG: jax.tree_map"
    assert check(write("tests/a.py", use), write("a.ipynb", notebook(use))).status == 0
    assert not Path("ran").exists()
