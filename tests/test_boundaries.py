"""The rules of the design that ruff and the import contract cannot state."""

import ast
import sys
from collections import Counter

from tests.ranks import ROOT, run


def modules_in(*folders):
    """`rglob` does not follow the links in shardplan/."""
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    assert files
    return [(file.relative_to(ROOT), ast.parse(file.read_text())) for file in files]


def imported_names(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def test_only_compat_imports_private_parts_of_other_libraries():
    private = [
        (str(file), name)
        for file, tree in modules_in("schemas", "compiler", "runtime", "shardplan")
        for node in ast.walk(tree)
        for name in imported_names(node)
        if "._" in name and "compat" not in file.parts
    ]
    assert private == []


def test_the_compiler_does_not_raise_or_bypass_constructors():
    found = [
        f"{file}:{node.lineno}"
        for file, tree in modules_in("compiler")
        for node in ast.walk(tree)
        if isinstance(node, ast.Raise | ast.Assert)
        or (isinstance(node, ast.Attribute) and node.attr in ("unwrap", "model_copy", "model_construct"))
    ]
    assert found == []


def test_no_two_public_classes_share_a_name():
    counts = Counter(
        node.name
        for _, tree in modules_in("schemas", "compiler", "runtime", "shardplan")
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in counts.items() if count > 1] == []


def test_using_the_library_changes_no_setting_of_the_process(tmp_path):
    result = run([sys.executable, "-m", "tests.process_settings", tmp_path], timeout=400)
    assert (result.returncode, result.stdout.splitlines()[-1:]) == (0, ["changed: []"]), result.stderr
