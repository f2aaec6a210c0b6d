"""Imports point one way, and the jobs that have one file stay in it."""

import ast
import re
from pathlib import Path

import pytest

import hilbert_head as hh

PACKAGE, TESTS = Path(hh.__file__).parent, Path(__file__).parents[1]
# Each part may import itself and those before it.
LEVELS = ["_state", "_core", "_geometry", "_pieces", "_optimizers", "_monitor", "_model", "keras"]
# These see the library as its users do.
USERS = ["check", "cli"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def parts_imported_by(part):
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    found = [name for path in files for name in imports(path) if name[0] == "hilbert_head"]
    return {name[1] if name[1:] else "the public names" for name in found}


def test_every_part_has_a_level():
    parts = {
        path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")
    }
    assert parts == {"__init__", *LEVELS, *USERS}


@pytest.mark.parametrize("part", LEVELS)
def test_imports_point_down(part):
    assert parts_imported_by(part) <= set(LEVELS[: LEVELS.index(part) + 1])


@pytest.mark.parametrize(
    ("subject", "may_import"),
    [("finding", {"finding"}), ("routing", {"finding", "routing"}), ("moving", {"moving"})],
)
def test_of_a_models_three_subjects_only_routing_needs_another(subject, may_import):
    found = [name for x in (PACKAGE / "_model" / subject).glob("*.py") for name in imports(x)]
    assert {name[2] for name in found if name[:2] == ["hilbert_head", "_model"]} == may_import


def test_the_core_names_no_rule_and_no_rules_state():
    text = "".join(path.read_text() for path in (PACKAGE / "_core").glob("*.py"))
    assert not re.findall(r"\b(lean|paced|rownorm|sinkhorn|momentum|debt|row_rms)\b", text)


@pytest.mark.parametrize("part", USERS)
def test_the_commands_use_only_public_names(part):
    assert parts_imported_by(part) <= {part, "the public names", "__version__", *hh.__all__}


@pytest.mark.parametrize(
    ("pattern", "file"),
    [
        (r"get_abstract_mesh|\.sharding\.mesh|AxisType", "sharding.py"),
        (r"jnp\.matmul|Precision\.", "precision.py"),
    ],
)
def test_one_file_reads_meshes_and_one_sets_precision(pattern, file):
    files = (
        path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] not in USERS
    )
    assert [path.name for path in files if re.search(pattern, path.read_text())] == [file]


def test_the_tests_import_no_script():
    found = {name[0] for path in TESTS.rglob("*.py") for name in imports(path)}
    assert not found & {"benchmarks", "studies", "integrations"}
