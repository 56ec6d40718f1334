"""MkDocs hooks that add the generated pages: the README, the changelog and the API reference."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import griffe
from mkdocs.structure.files import File

import minidx

# The names of `minidx` itself go on a page by the package or module that defines them.
TOPICS = {
    "Models and files": ("models", "serialization"),
    "Layers": ("layers",),
    "Losses": ("losses",),
    "Optimizers and schedules": ("optimizers",),
    "Training": ("training",),
    "Solvers": ("solvers",),
    "Gradients": ("gradients",),
    "Export": ("export",),
    "Errors": ("errors",),
}
MODULES = ("ops", "tables", "sklearn", "metrics", "problems", "data", "plot")
# Users get these from minidx, and never construct them.
MADE_BY_MINIDX = ("CompiledFunction", "Model", "Scope", "Step", "Stream", "Tensor", "Weight")
ALIASES = """\
Signatures also use these private aliases:

| Alias | Meaning |
|---|---|
| `Array`, `FloatArray` | A NumPy array; one of floats |
| `Data` | Anything that `np.asarray` takes, or a tuple for a net with several arrays |
| `Chunk`, `Chunks` | A tuple `(x, y)` or `(x, y, sample_weight)`; an iterable of chunks |
| `Factor` | A number or, in a compiled function, a tensor of one element |
| `Metric` | A function `(outputs, y) -> float`, of which higher is better |
| `NestedShape` | A shape, or a nested tuple of shapes |
| `Operand` | A `Tensor` or a number |
| `PathLike` | A string or a `pathlib.Path` |
| `Tensors` | A `Tensor`, or a tuple of them |
"""


class Constructors(griffe.Extension):
    """Layers, losses and optimizers become dataclasses at run time, which no source shows."""

    def on_class(self, *, cls, **_):
        if cls.name in MADE_BY_MINIDX:
            cls.members.pop("__init__", None)
            return
        value = griffe.dynamic_import(cls.path) if cls.parent.is_module else None
        if not dataclasses.is_dataclass(value):
            return
        parameters = [
            griffe.Parameter(
                each.name,
                kind=griffe.ParameterKind[each.kind.name.lower()],
                default=None if each.default is each.empty else repr(each.default),
            )
            for each in inspect.signature(value).parameters.values()
        ]
        cls.set_member(
            "__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        )


def topic_of(name):
    value = getattr(minidx, name)
    source = value.__module__ if inspect.isclass(value) or inspect.isfunction(value) else ""
    package = source.removeprefix("minidx.").partition(".")[0]
    return next((title for title, packages in TOPICS.items() if package in packages), "Types")


def reference():
    """The public names on each page, by its title."""
    pages = {title: [] for title in (*TOPICS, "Types")}
    for name in minidx.__all__:
        if name not in MODULES:
            pages[topic_of(name)].append(f"minidx.{name}")
    for module in (f"minidx.{name}" for name in MODULES):
        pages[module] = [f"{module}.{name}" for name in importlib.import_module(module).__all__]
    return pages


def entry(name):
    # The estimators get `fit` from a private base. Other classes' bases have entries of their own.
    inherits = name.startswith("minidx.sklearn.")
    return f"::: {name}\n    options: {{inherited_members: {inherits}}}"


def path_of(title):
    return f"api/{title.removeprefix('minidx.').split()[0].lower()}.md"


def on_config(config):
    config.nav.append({"API": [{title: path_of(title)} for title in reference()]})


def on_files(files, config):
    for name, page in (("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        text = Path(config.config_file_path).with_name(name).read_text("utf-8")
        files.append(File.generated(config, page, content=text.replace("](docs/", "](")))
    for title, names in reference().items():
        content = "\n\n".join(
            [f"# {title}", ALIASES * (title == "Types"), *map(entry, sorted(names))]
        )
        files.append(File.generated(config, path_of(title), content=content))
