"""How files and pickles name classes, where users' names meet each other's and ours."""

import dataclasses
import inspect
import io
import json
import pickle
import subprocess
import sys
import textwrap

import pytest

import minidx as mx
from minidx import config, sklearn, tables
from tests.released import own_classes
from tests.released.test_samples import ESTIMATORS, SAMPLES, unpickled


@pytest.fixture(autouse=True)
def classes_are_forgotten():
    users, built_in = list(config.USERS_CLASSES), dict(config.REGISTRY)
    yield
    config.USERS_CLASSES[:] = users
    config.REGISTRY.clear()
    config.REGISTRY.update(built_in)


def define(module, factor, name="Gain"):
    """Runs a class statement, as importing `module` or running a notebook's cell does."""
    namespace = {"__name__": module, "mx": mx}
    source = f"class {name}(mx.SameShape[mx.NoGrads]): forward = lambda s, x, scope: x * {factor}"
    exec(source, namespace)
    return namespace[name]


def forget(cls):
    config.USERS_CLASSES.remove(cls)


@pytest.fixture
def saved(tmp_path):
    def saved(*layers):
        mx.Sequential(mx.Bias(1), *layers).build(backend="numpy").save(tmp_path / "model")
        return tmp_path / "model"

    return saved


def factor_in(path, **options):
    return mx.load(path, backend="numpy", **options)([1.0]).item()


def test_two_packages_with_one_name_work_in_one_net(saved):
    assert factor_in(saved(define("audio", 2)(), define("image", 5)())) == 10


def test_another_packages_class_never_takes_its_place(saved):
    path, image = saved((audio := define("audio", 2))()), define("image", 5)
    forget(audio)
    with pytest.raises(mx.CheckpointError, match=r"from audio, but .* from image.*like=net"):
        factor_in(path)
    assert factor_in(path, like=mx.Bias(1) >> image()) == 5


def test_a_class_that_moves_from_a_script_to_a_module_loads_with_a_warning(saved):
    path = saved((script := define("__main__", 2))())
    forget(script)
    define("layers", 2)
    with pytest.warns(UserWarning, match="saved from __main__, and is read as that of layers"):
        assert factor_in(path) == 2


def test_a_cell_that_runs_again(saved):
    first = define("__main__", 2)()
    define("__main__", 3)
    assert factor_in(path := saved(first)) == 3
    assert factor_in(path, like=mx.Bias(1) >> first) == 2


def test_classes_of_one_name_in_one_module(saved):
    class Encoder:
        class Block(define("base", 2, "Base")):
            pass

    class Decoder:
        class Block(define("base", 7, "Base")):
            pass

    assert factor_in(saved(Encoder.Block(), Decoder.Block())) == 14


def test_json_without_an_origin_is_refused_if_two_classes_fit():
    audio = define("audio", 2)
    assert mx.from_json('{"type": "Gain"}') == audio()
    define("image", 5)
    with pytest.raises(mx.ConfigError, match="audio and image each have a class Gain"):
        mx.from_json('{"type": "Gain"}')


def test_a_later_built_in_lives_beside_a_users_class_of_its_name(saved):
    ours = mx.Mish
    for layer in (ours(), own_classes.Mish()):
        assert mx.from_json(mx.to_json(layer)) == layer
    assert mx.from_json('{"type": "Mish"}') == own_classes.Mish()
    forget(own_classes.Mish)
    assert mx.from_json('{"type": "Mish"}') == ours()
    assert factor_in(saved(ours())) == pytest.approx(0.8650984)
    with pytest.raises(mx.CheckpointError, match=r"no layer 'Mish'.*import its module"):
        mx.load(SAMPLES / "own_classes.safetensors")


def test_a_new_option_changes_only_the_json_that_uses_it():
    before = json.loads(mx.to_json(mx.Huber()))

    class Grown(mx.Huber):
        power: int = config.new_option(default=2)

    assert json.loads(mx.to_json(Grown())).keys() == before.keys()
    assert mx.from_json(mx.to_json(Grown(power=3))) == Grown(power=3)
    assert dataclasses.fields(Grown)[-1].kw_only


@pytest.mark.parametrize(
    "name", ["descriptions", "gradients", "model", "trainer", "own_classes", *ESTIMATORS]
)
def test_new_pickles_name_public_classes_only(name):
    public = {name for module in (mx, sklearn, tables) for name in module.__all__}
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("minidx"):
                named.add(name)
            return super().find_class(module, name)

    value = unpickled(name)
    assert type(Noting(io.BytesIO(pickle.dumps(value))).load()) is type(value)
    assert named - public == set()


def test_public_classes_show_their_source():
    assert inspect.getsource(mx.Linear).startswith("class Linear(")


def test_a_users_class_may_have_the_name_of_any_built_in(saved):
    own = define("audio", 2, "ReLU")()
    for layer in (own, mx.ReLU(), mx.Sequential(own, mx.ReLU(), mx.Mish())):
        assert mx.from_json(mx.to_json(layer)) == layer
    assert factor_in(saved(own, mx.ReLU())) == 2
    assert mx.to_json(mx.Bias(1) >> mx.Mish()).count("$from") == 1


SCRIPT = """
    from __future__ import annotations
    import joblib
    import numpy as np
    import minidx as mx

    class Times(mx.SameShape[mx.NoGrads]):
        factor: float
        offset: mx.Rate = 0.0

        def forward(self, x, scope):
            return x * self.factor

    @mx.loss_function(target_shape=())
    def squared(output, target):
        return (output - target) ** 2

    def trained(net, loss, path):
        trainer = mx.Trainer(net.build(backend="numpy"), loss, mx.SGD(0.01))
        trainer.step(np.ones((1, 2)), [0.0])
        trainer.save(path)
        return trainer, repr(mx.Trainer.load(path, backend="numpy").model.net)

    net = mx.Bias(2) >> Times(3.0)
    [(trainer, text)] = joblib.Parallel(2)([joblib.delayed(trained)(net, squared, "there")])
    assert text == repr(net) == "Sequential(Bias(2), Times(3.0))", text
    trainer.save("here")
    for path in ("there", "here"):
        loaded = mx.Trainer.load(path, backend="numpy")
        assert loaded.model.net == net
        assert np.isclose(loaded.step(np.ones((1, 2)), [0.0]), (3 * 0.91) ** 2)
"""


def test_a_scripts_classes_and_functions_go_through_joblib(tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    command = [sys.executable, "-W", "error::UserWarning", "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
