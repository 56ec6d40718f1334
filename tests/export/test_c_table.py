"""The header of a table's model takes the table's own columns."""

import dataclasses
import subprocess

import numpy as np
import pandas as pd
import pytest

import minidx as mx
from minidx import tables
from tests.export.compiling import SANITIZED, compile_c

KINDS = {"a b": "A_B", "a-b": "A_B_2", "*/ 7": "7", None: "UNKNOWN"}


def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"float": rng.normal(size=80), "kind": rng.choice([*KINDS], 80)})
    frame["2nd time"] = pd.to_datetime(rng.integers(-(10**7), 10**8, 80), unit="s")
    frame["clock"] = 1.7e9 + rng.normal(size=80).round(2)
    frame.loc[::9, "float"] = frame.loc[::11, "2nd time"] = None
    return frame


@pytest.mark.parametrize("compiler", ["gcc", "g++"])
@pytest.mark.parametrize("target", [[*"xyz"], [-0.5, 0.25, 7.5], [1.7e9, 1.7e9 + 0.5, 1.7e9 + 2]])
def test_a_row_in_c_gives_what_predict_gives(target, compiler, tmp_path):
    frame = table().assign(y=np.resize(target, 80))
    config = tables.suggest(frame, "y", small=True)
    config = dataclasses.replace(config, epochs=20, early_stopping=None)
    model = tables.train(config, frame, backend="numpy").model
    mx.export_c(model, tmp_path / "net.h")
    days = (frame["2nd time"] - pd.Timestamp(0)) / pd.Timedelta(days=1)
    calls = [
        f"row.float_2 = (float){x}; row.x2nd_time = {day}; row.clock = {clock};".replace(
            "nan", "(double)NAN"
        )
        + f"row.kind = NET_KIND_IS_{KINDS.get(kind, 'UNKNOWN')};"
        + 'printf("%.17g ", (double)net_predict(&row));'
        for x, kind, day, clock in zip(frame["float"], frame.kind, days, frame.clock, strict=True)
    ]
    lines = ['#include "net.h"', "#include <stdio.h>", "int main(void) { net_row row;", *calls]
    (source := tmp_path / "main.c").write_text("\n".join([*lines, "return 0; }", ""]))
    program = compile_c(compiler, source, *SANITIZED, "-lm")
    found = np.array(subprocess.check_output(program).split(), float)
    expected = tables.predict(model, frame)
    assert len(set(expected.values)) > 1
    if expected.labels:
        assert found.tolist() == expected.probabilities.argmax(1).tolist()
    else:
        np.testing.assert_allclose(found, expected.values, atol=1e-4, rtol=0)
