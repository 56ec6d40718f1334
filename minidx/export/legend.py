"""The meaning of each input and output element, if the model knows its column names."""

from dataclasses import dataclass

from minidx.export.graph import Exportable


@dataclass(frozen=True)
class Legend:
    """Users' text, unescaped. `outputs` are the labels of a column, or the target's name."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    labels_of: str | None = None


def legend_of(model: Exportable) -> Legend:
    from minidx.tables.encoding import encoding_of  # here, so that `import minidx` stays quick

    if (encoding := encoding_of(model.attachments, model.signature)) is None:
        return Legend(model.columns or ())
    inputs = tuple(encoding.describe_inputs())
    target = getattr(encoding.target, "in_net", encoding.target.name)
    return Legend(inputs, encoding.labels, target) if encoding.labels else Legend(inputs, (target,))
