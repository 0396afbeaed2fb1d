"""The adapters may use only what the frameworks publish. Anything else can be renamed, and then fails in silence."""

import ast
import re
from pathlib import Path

import pytest

from zarrloader import adapters
from zarrloader.loader import ranks

FILES = [*sorted(Path(adapters.__file__).parent.glob("*.py")), Path(ranks.__file__)]
FORBIDDEN = {
    "currentframe",
    "src",
    "inspect.stack",
    "getouterframes",
    "traceback",
    "f_back",
    "f_locals",
    "gc",
    "setattr",
    "__class__",
    "__bases__",
}
#: The published methods of named tuples.
ALLOWED = {"_asdict", "_replace"}
PRIVATE = re.compile(r"_[A-Za-z]\w*(?<!__)")


def sins(code):
    tree = ast.parse(code)
    nodes = list(ast.walk(tree))
    # What a class reads of itself it must define, or the name is that of a framework's base class.
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    own |= {node.target.id for node in nodes if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            is_own = ast.unparse(node.value) == "self" and node.attr in own
            names = [] if is_own else [node.attr, ast.unparse(node)]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = ".".join([getattr(node, "module", None) or "", *(each.name for each in node.names)]).split(".")
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "sys.modules.get"):
            names = [
                part for each in node.args if isinstance(each, ast.Constant) for part in str(each.value).split(".")
            ]
        else:
            names = [node.id] if isinstance(node, ast.Name) and node.id == "setattr" else []
        yield from (name for name in names if name in FORBIDDEN or (PRIVATE.fullmatch(name) and name not in ALLOWED))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_no_stack_is_walked_no_class_reassigned_and_nothing_private_touched(path):
    assert list(sins(path.read_text())) == []


@pytest.mark.parametrize(
    "code",
    [
        "inspect.currentframe()",
        "sys._getframe()",
        "import traceback",
        "loader.__class__ = Other",
        "trainer.fit_loop._combined_loader",
        "getattr(loop, '_states', [])",
        "self._signature_columns",
        "from torch.utils.data._utils import fetch",
        "sys.modules.get('keras.src.backend')",
    ],
)
def test_the_check_finds_each_sin(code):
    assert list(sins(code))
