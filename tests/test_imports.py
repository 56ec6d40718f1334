"""Imports point down the table in docs/architecture.md."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "minidx"
# `net.build()` imports the model when it is called.
DEFERRED = {("layers", "models")}


def table_rows():
    """For each module or folder of the package, its row in the table."""
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    section = page.partition("## The package")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {name: k for k, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}


def imports():
    """Each `(importer, imported, whether it is at the top of a file)` between those parts."""
    parts = {path.stem for path in PACKAGE.iterdir()}
    for path in PACKAGE.rglob("*.py"):
        importer = Path(path.relative_to(PACKAGE).parts[0]).stem
        tree = ast.parse(path.read_text(encoding="utf-8"))
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    package, name, *_ = f"{prefix}{alias.name}.".split(".")
                    if package == "minidx" and name != importer:
                        yield importer, name if name in parts else "__init__", node in tree.body


def test_the_table_lists_the_whole_package():
    present = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert set(table_rows()) == {Path(name).stem for name in present}


def test_imports_point_one_way():
    rows, sorter = table_rows(), graphlib.TopologicalSorter()
    for importer, imported, is_at_top in imports():
        if is_at_top or (importer, imported) not in DEFERRED:
            assert rows[importer] <= rows[imported], f"{importer} imports {imported}"
            sorter.add(importer, imported)
    sorter.prepare()  # raises on a cycle within a row


def test_no_circle_of_files_has_more_than_two():
    """Imports for type checkers, and those inside functions, count too."""
    paths = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    edges = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                inner = f"{node.module}.{alias.name}"
                edges[name] |= {inner if inner in paths else node.module} & paths.keys()
    # `build` and `>>` each make a circle of two. With those taken as one file, none is left.
    for partner in ("minidx.models.model", "minidx.layers.sequential"):
        edges["minidx.layers.base"] |= edges.pop(partner) - {"minidx.layers.base"}
    graphlib.TopologicalSorter(edges).prepare()


def test_the_top_has_few_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 11


def test_only_its_own_file_reaches_into_a_model_or_a_trainer():
    for path in PACKAGE.rglob("*.py"):
        if path.name not in ("model.py", "trainer.py"):
            assert not re.search(r"(?<!self)\._(engine|run)\b", path.read_text(encoding="utf-8")), (
                path
            )
