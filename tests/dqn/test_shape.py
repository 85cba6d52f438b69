"""The shell owns its state, and no part is handed the model untyped."""

import ast
from pathlib import Path

import sb3_lmc.dqn
from sb3_lmc import ULMCDQN

FOLDER = Path(sb3_lmc.dqn.__file__).parent
NODES = [
    (f"{path.relative_to(FOLDER).as_posix()}", node)
    for path in FOLDER.rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
]


def test_no_signature_takes_the_model_as_any():
    arguments = [(file, node) for file, node in NODES if isinstance(node, ast.arg) and node.annotation is not None]
    assert len(arguments) > 500
    assert [
        file for file, node in arguments if node.arg in ("model", "agent") and "Any" in ast.unparse(node.annotation)
    ] == []


def test_only_the_agents_read_the_shells_private_attributes():
    private = {name for name in vars(ULMCDQN("MlpPolicy", "CartPole-v1").learn(1)) if name.startswith("_")}
    readers = {
        file
        for file, node in NODES
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
    }
    assert readers == {"shell/base.py"}
