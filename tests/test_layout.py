"""The rules of the code's layout that the import linter cannot check."""

import ast
import os
from collections import defaultdict
from pathlib import Path

from shardtune.config.options import OBJECTIVES

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/shardtune"
MOST_FILES = 16


def modules(folder, outside=()):
    """Return the Python files under `folder`, but for those in the subfolders `outside`."""
    paths = sorted(folder.rglob("*.py"))
    assert paths
    return [path for path in paths if not any(path.is_relative_to(folder / name) for name in outside)]


def places(paths, is_wanted):
    """Return the file and line of each node of the files' syntax trees that `is_wanted`."""
    return [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_bytes()))
        if is_wanted(node)
    ]


def compares_with_an_objectives_name(node):
    def names_one(operand):
        items = operand.elts if isinstance(operand, ast.Tuple | ast.List | ast.Set) else [operand]
        return any(isinstance(item, ast.Constant) and item.value in OBJECTIVES for item in items)

    if isinstance(node, ast.Compare):
        return any(map(names_one, [node.left, *node.comparators]))
    return isinstance(node, ast.MatchValue) and names_one(node.value)


def test_no_folder_holds_too_many_files():
    crowded = {}
    for top in ("benchmarks", "docs", "examples", "src", "tests"):
        for folder, subfolders, files in os.walk(ROOT / top):
            holds_data = Path(folder).name == "fixtures" and "__init__.py" not in files
            subfolders[:] = [] if holds_data else [name for name in subfolders if not name.startswith((".", "__"))]
            if len(files) > MOST_FILES and not holds_data:
                crowded[str(Path(folder).relative_to(ROOT))] = len(files)
    assert not crowded, f"Sort each into subfolders by job, of at most {MOST_FILES} files."


def test_no_file_name_is_used_twice():
    by_name = defaultdict(list)
    # These two are named after the commands and the trainers.
    for path in modules(SOURCE, outside=("commands", "config/trainers")):
        by_name[path.name].append(str(path.relative_to(SOURCE)))
    repeated = [paths for name, paths in by_name.items() if len(paths) > 1 and name != "__init__.py"]
    assert not repeated, "Give each file a name that says how it differs from the other."


def test_no_kernel_setting_is_a_process_global():
    found = places(modules(SOURCE / "kernels"), lambda node: isinstance(node, ast.Global))
    assert not found, "Put the setting into kernels/settings.py: two models in one process may differ in it."


def test_only_config_knows_the_objectives_by_name():
    found = places(modules(SOURCE, outside=("config",)), compares_with_an_objectives_name)
    assert not found, "Ask `options.objective_traits`, and add a trait to config/objective_traits.py if none says it."


def test_a_comparison_with_an_objectives_name_is_recognized():
    def is_found(code):
        return any(map(compares_with_an_objectives_name, ast.walk(ast.parse(code))))

    assert all(map(is_found, ['a != "sft"', 'a in ("dpo", "kto")', 'match a:\n case "orpo": pass']))
    assert not any(map(is_found, ['a == "pairs"', 'print("dpo")']))
