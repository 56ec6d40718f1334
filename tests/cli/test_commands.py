import csv
import importlib.metadata
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import pytest

import minidx as mx
from minidx import tables
from minidx.cli import main
from minidx.config import REGISTRY
from minidx.tables import reader
from tests.open_files import held_open
from tests.tables.samples import config_for, fruit, write

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(mx.__file__).parents[1])}
TRAIN = "train run.json --data fruit.csv -o new --backend numpy"
PREDICT = "predict model fruit.csv --backend numpy"


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return list(csv.reader(io.StringIO(self.out)))


@pytest.fixture(scope="module")
def starting_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    config = config_for(table := write(folder / "fruit.csv", fruit()), "grade")
    config.save(folder / "run.json")
    tables.train(config, table, backend="numpy").model.save(folder / "model")
    return folder


@pytest.fixture
def run(starting_files, tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with fruit.csv, run.json and a model."""
    monkeypatch.chdir(shutil.copytree(starting_files, tmp_path, dirs_exist_ok=True))

    def run(command):
        with pytest.raises(SystemExit) as exit:
            main(command.split())
        return Ran(exit.value.code, *capsys.readouterr())

    return run


def test_from_a_table_to_predictions(run):
    said = run("init fruit.csv --target grade --ignore price -o run.json")
    assert "classification of 'grade'" in said.out
    assert "'price': left out" in said.out
    assert "Total" in run("check run.json").out
    trained = run("train run.json --data fruit.csv -o new --progress")
    assert "held-out rows: accuracy" in trained.out
    assert "5 members: 100%" in trained.err
    assert sorted(os.listdir()) == ["fruit.csv", "model", "new", "run.json", "run.json.old"]
    assert tables.RunConfig.load("run.json.old").members == 1
    assert "1 if farm is east" in run("check new").out
    said = run("evaluate new fruit.csv --importance").out
    assert all(
        word in said for word in ("AUC", "constant guess", "Confusion", "Importance", "mass")
    )
    truth = (new := fruit(50, seed=1)).pop("grade")
    write("new.csv", {"id": range(50), **new})
    header, *rows = run("predict new new.csv --keep id").rows
    assert header == ["grade", "p(fine)", "p(poor)", "id"]
    assert [row[3] for row in rows] == list(map(str, range(50)))
    assert np.mean([row[0] == label for row, label in zip(rows, truth, strict=True)]) > 0.9


def test_a_checkpoint_that_is_open_does_not_cost_the_model(run):
    assert run(f"{TRAIN.replace('new', 'first')} --checkpoint new.checkpoint").status == 0
    with held_open("new.checkpoint"):
        done = run(f"{TRAIN} --resume")
    assert (done.status, Path("new.checkpoint").exists()) == (0, True)
    assert "earlier checkpoint there is kept" in done.err
    assert mx.load("new", backend="numpy").params == mx.load("model", backend="numpy").params


def test_checkpoints_are_set_aside_together_or_not_at_all(run):
    config_for("fruit.csv", "grade", members=2).save("run.json")
    for name in ("new.checkpoint", "new.checkpoint.2"):
        Path(name).write_text(name)
    before = sorted(Path().iterdir())
    with held_open("new.checkpoint.2"):
        done = run(TRAIN)
    assert (done.status, "rename new.checkpoint.2" in done.err) == (1, True)
    assert sorted(Path().iterdir()) == before


def test_a_run_repeats_exactly(run):
    assert run(TRAIN).status == 0
    assert mx.load("new", backend="numpy").params == mx.load("model", backend="numpy").params


def test_printed_numbers_are_the_models(run):
    config_for("fruit.csv", "price").save("run.json")
    assert "RMSE" in run(TRAIN).out
    values = tables.predict(mx.load("new", backend="numpy"), "fruit.csv").values
    header, *rows = run(PREDICT.replace("model", "new")).rows
    assert header == ["price"]
    assert (np.array(rows, np.float32)[:, 0] == values).all()
    header, *rows = run(PREDICT.replace("model", "new") + " --interval 0.9").rows
    assert header == ["price", "low(price)", "high(price)"]
    assert all(float(low) < float(value) < float(high) for value, low, high in rows)


def test_table_options_are_kept_in_the_config(run):
    columns = fruit()
    columns["mass"] = ["lost", *(f"{mass:,.0f}" for mass in columns["mass"][1:])]
    write("fruit.csv", columns)
    init = "init fruit.csv --target grade --ignore price -o run.json --missing lost"
    assert "--decimal ." in run(init).err
    assert run(f"{init} --decimal .").status == 0
    form = tables.RunConfig.load("run.json").table
    assert (form.decimal, form.missing[-1]) == (".", "lost")
    assert len(run(f"{PREDICT} --decimal . --missing lost").rows) == 121


def test_a_kept_target_has_a_name_of_its_own(run):
    header = run(f"{PREDICT} --keep grade").rows[0]
    assert header == ["grade", "p(fine)", "p(poor)", "given(grade)"]


def test_text_stays_text_in_a_spreadsheet(run):
    labels = ["=1+1", "@SUM(A1)", "-1", '+a,"b"']
    write("fruit.csv", {"@x": [0.5, 1.5, 2.5, 3.5] * 30, "=y": labels * 30})
    run("init fruit.csv --target =y -o run.json --category @x")
    run("train run.json --data fruit.csv -o new")
    header, *rows = run("predict new fruit.csv --keep @x --keep =y --backend numpy").rows
    assert (header[0], *header[-2:]) == ("'=y", "'@x", "given(=y)")
    expected = ["'=1+1", "'@SUM(A1)", "-1", '\'+a,"b"'] * 30
    assert [row[0] for row in rows] == [row[-1] for row in rows] == expected


def test_check_lists_every_fault_and_train_two(run):
    data = json.loads(Path("run.json").read_text()) | {"epocs": 1, "seed": -1, "loss": {}}
    Path("run.json").write_text(json.dumps(data))
    checked, trained = run("check run.json"), run(TRAIN)
    assert (checked.status, checked.out, len(checked.err.splitlines())) == (1, "", 3)
    assert "run.json: $.epocs: RunConfig has no such field; did you mean 'epochs'?" in checked.err
    assert len(trained.err.splitlines()) == 2
    assert "1 more" in trained.err


def test_check_takes_a_bare_net_and_allocates_none_of_it(run):
    Path("net.json").write_text(mx.to_json(net := mx.Linear(30_000, 30_000) >> mx.ReLU()))
    assert "900,030,000" in run("check net.json").out
    exec(run("check net.json --python").out, names := {})
    assert names["net"] == net


def test_schema(run):
    assert "batch_size" in json.loads(run("schema").out)["properties"]


def test_record_and_plot(run):
    run(f"{TRAIN} --record run.jsonl")
    assert len(mx.read_record("run.jsonl").epochs) == 2
    assert run("plot run.jsonl").status == run("plot run.jsonl -o c.svg").status == 0
    assert Path("run.png").read_bytes().startswith(b"\x89PNG")
    assert "<svg" in Path("c.svg").read_text()


def test_export(run):
    assert run("export model -o net.onnx").status == 0
    session, x = onnxruntime.InferenceSession("net.onnx"), np.float32([[1500, 0, 1, 0]])
    (output,) = session.run(None, {session.get_inputs()[0].name: x})
    np.testing.assert_allclose(output, mx.load("model", backend="numpy")(x), atol=1e-5)
    assert "bytes" in run("export model -o net.h --name fruit").out
    assert all(word in Path("net.h").read_text() for word in ("fruit_forward", "north", "poor"))
    opening = Path("net.h").read_text().partition("*/")[0]
    assert all(word in opening for word in ("logits", "softmax", "fruit_label(k)"))
    assert run("export model -o small.h --integers int8 --data fruit.csv").status == 0
    assert "int8_t" in Path("small.h").read_text()


def test_export_a_stream(run):
    (model := (mx.Input(5, 2) >> mx.GRU(2, 3)).build(seed=0, backend="numpy")).save("gru")
    mx.export_c(model, "python.h", stream=True)
    assert "net_step" in run("export gru -o net.h --stream").out
    assert Path("net.h").read_text() == Path("python.h").read_text()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("trian", "No such command"),
        ("train run.json", "--data"),
        ("predict model fruit.csv --decimal x", "--decimal"),
        ("check absent.json", "No such file"),
        ("check fruit.csv", "not valid JSON"),
        ("init absent.csv --target y -o new", "no file absent.csv"),
        ("init fruit.csv --target grad -o run.json", "did you mean 'grade'"),
        ("init fruit.csv --target grade -o fruit.csv", "named twice"),
        ("init model --target grade -o new", "can't read model"),
        ("train run.json --data fruit.csv -o nowhere/new", "no folder nowhere"),
        ("train run.json --data fruit.csv -o .", "a folder"),
        ("train run.json --data fruit.csv -o net.h", "`minidx export` makes net.h"),
        ("train run.json --data absent.csv -o model", "no file"),
        (f"{TRAIN} --record fruit.csv", "named twice"),
        (f"{TRAIN} --resume", "no checkpoint"),
        (f"{TRAIN} --backend gpu", "backend"),
        ("predict fruit.csv model", "not a safetensors file"),
        (f"{PREDICT} --keep nothing", "no column 'nothing'"),
        (f"{PREDICT} --interval 0.9", "for regression only"),
        ("plot fruit.csv", "fruit.csv"),
        ("export model -o net.txt", ".onnx"),
        ("export model -o net.h --integers int8", "--data"),
        ("export model -o net.onnx --name x", "for C"),
        ("export model -o net.onnx --stream", "needs no stream"),
        ("export model -o net.h --stream --integers int8 --data fruit.csv", "needs no stream"),
        ("export model -o net.h --name 1x", "name"),
    ],
)
def test_an_error_is_short_and_changes_no_file(run, command, cause):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = run(command)
    assert status in (1, 2)
    assert (out, len(err.splitlines())) == ("", 1)
    assert err.startswith("error: ") and cause in err and "internal error" not in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_model_file_is_not_sent_to_check(run, monkeypatch):
    (mx.Input(2) >> mx.Sine() >> mx.Sine() >> mx.Sine()).build(backend="numpy").save("model")
    monkeypatch.delitem(REGISTRY, "Sine")
    assert run("export model -o net.h").err.endswith("(and 1 more)\n")


def test_a_fault_in_the_last_row_leaves_no_output(run, monkeypatch):
    monkeypatch.setattr(reader, "CELLS_A_PIECE", 1)
    with open("fruit.csv", "a") as file:
        file.write("heavy,east,1,fine\n")
    status, out, err = run(PREDICT)
    assert (status, out) == (1, "")
    assert "row 121" in err


def test_divergence_leaves_no_model(run):
    config_for("fruit.csv", "price", optimizer=mx.SGD(1e9)).save("run.json")
    status, _, err = run(TRAIN)
    assert (status, len(err.splitlines()), Path("new").exists()) == (1, 1, False)
    assert "step" in err


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.delattr("pyarrow.parquet", raising=False)  # if another test has imported it
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    Path("fruit.parquet").touch()
    assert "'tables' extra" in run(PREDICT.replace(".csv", ".parquet")).err


def test_help_loads_neither_llvm_nor_pyarrow():
    command = [sys.executable, "-X", "importtime", "-m", "minidx", "--help"]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    assert "predict" in done.stdout
    assert "typer" in done.stderr
    assert not any(name in done.stderr for name in ("llvmlite", "pyarrow", "matplotlib"))


@pytest.mark.skipif(os.name != "posix", reason="Windows can't send Ctrl-C to just one process")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_leaves_a_checkpoint(run, stop):
    config_for("fruit.csv", "grade", epochs=10**6, early_stopping=None).save("run.json")
    command = [sys.executable, "-m", "minidx", *TRAIN.split(), "--record", "log"]
    with subprocess.Popen(
        command,
        env=ENVIRONMENT,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            log = Path("log")
            while process.poll() is None and not (log.exists() and log.stat().st_size > 1000):
                time.sleep(0.05)
            process.send_signal(stop)
            err = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (process.returncode, len(err.splitlines())) == (130, 1)
    assert "--resume" in err and not Path("new").exists()

    epochs = mx.Trainer.load("new.checkpoint", backend="numpy").epochs + 2
    config_for("fruit.csv", "grade", epochs=epochs, early_stopping=None).save("run.json")
    assert "resuming after" in run(f"{TRAIN} --resume").err
    assert not Path("new.checkpoint").exists()
    run(TRAIN.replace("new", "whole"))
    assert mx.load("new", backend="numpy").params == mx.load("whole", backend="numpy").params


def test_a_new_run_keeps_the_checkpoint_of_another(run):
    Path("new.checkpoint").write_text("hours of work")
    assert "new.checkpoint.old" in run(TRAIN).err
    assert Path("new.checkpoint.old").read_text() == "hours of work"


def test_a_failed_init_keeps_the_config(run):
    before = Path("run.json").read_text()
    assert run("init fruit.csv --target none -o run.json").status == 1
    assert run("init fruit.csv --target grade --target price -o run.json").status == 2
    assert Path("run.json").read_text() == before


@pytest.mark.parametrize("cell", ["a\rb", "a\n\nb", "-5%", "x;=1+1", "+1 (555) 010"])
def test_a_kept_cell_stays_one_cell_and_no_formula(run, cell):
    write("new.csv", {"mass": [1500], "farm": ["east"], "note": [cell]})
    _, (*_, found) = run("predict model new.csv --keep note --backend numpy").rows
    assert found == {"x;=1+1": "x;'=1+1", "+1 (555) 010": "'+1 (555) 010"}.get(cell, cell)


def test_groups_weights_coverage_and_explanations(run):
    write("fruit.csv", fruit() | {"crate": [*"abcdefgh"] * 15, "w": [1, 2] * 60})
    run("init fruit.csv --target price --ignore grade --group crate --weight w --small -o run.json")
    assert "new groups of 'crate'" in run(TRAIN).out
    assert "90%" in run("evaluate new fruit.csv --interval 0.9").out
    header, *rows = run("predict new fruit.csv --explain").rows
    assert header == ["price", "contribution(mass)", "contribution(farm)"]
    assert np.ptp(np.array(rows, float) @ [1, -1, -1]) < 0.01
    assert {row[0] for row in run(f"{PREDICT} --threshold 1e-9").rows[1:]} in ({"fine"}, {"poor"})


def test_any_model_is_calibrated_on_an_array(run):
    mx.Linear(3, 2).build(backend="numpy").save("plain")
    np.save("rows.npy", np.random.default_rng(0).normal(size=(50, 3)))
    assert ".npy" in run("export plain -o net.h --integers int8 --data fruit.csv").err
    assert run("export plain -o net.h --integers int8 --data rows.npy").status == 0
    assert "net_int8_forward" in Path("net.h").read_text()


def test_version(run):
    assert run("--version") == (0, f"minidx {importlib.metadata.version('minidx')}\n", "")
