"""The graph layers against their papers' formulas, written with an adjacency matrix."""

import numpy as np
import pytest

import minidx as mx
from tests.layer_table import ready_model

NODES = 12
RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, NODES, 4))
# With repeated edges, loops, and a last node that has no edge.
EDGES = RNG.integers(0, NODES - 1, (3, 2, 40))


def gcn(x, a, w):
    a = a * (1 - np.eye(NODES)) + np.eye(NODES)
    share = a.sum(1) ** -0.5
    return share[:, None] * a * share @ x @ w["lin.weight"].T + w["bias"]


def sage(x, a, w):
    mean = a @ x / np.maximum(a.sum(1, keepdims=True), 1)
    return mean @ w["lin_l.weight"].T + w["lin_l.bias"] + x @ w["lin_r.weight"].T


def gat(x, a, w):
    a, h = a * (1 - np.eye(NODES)) + np.eye(NODES), (x @ w["lin.weight"].T).reshape(NODES, 2, 3)
    scores = (h * w["att_dst"]).sum(-1)[:, None] + (h * w["att_src"]).sum(-1)
    scores = np.where(a[..., None], np.maximum(scores, 0.2 * scores), -np.inf)
    shares = a[..., None] * np.exp(scores - scores.max(1, keepdims=True))
    y = np.einsum("ijh,jhc->ihc", shares / shares.sum(1, keepdims=True), h)
    return (y.mean(1) if len(w["bias"]) == 3 else y.reshape(NODES, 6)) + w["bias"]


LAYERS = {
    mx.GCNConv(4, 3): gcn,
    mx.SAGEConv(4, 3): sage,
    mx.GATConv(4, 3, 2): gat,
    mx.GATConv(4, 3, 2, concat=False): gat,
}


@pytest.mark.parametrize("scale", [1, 60])
@pytest.mark.parametrize("layer", LAYERS, ids=repr)
def test_a_layer_follows_its_formula(layer, scale, backend):
    model = ready_model(mx.Input((NODES, 4), (2, 40)) >> layer, backend=backend)
    found, edges = model((scale * X, EDGES))
    np.testing.assert_array_equal(edges, EDGES)
    for x, (sources, targets), y in zip(scale * X, EDGES, found, strict=True):
        np.add.at(adjacency := np.zeros((NODES, NODES)), (targets, sources), 1)
        expected = LAYERS[layer](x, adjacency, model.part(0).state_dict())
        np.testing.assert_allclose(y, expected, atol=1e-4 * scale)


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
def test_padding_changes_no_output_and_no_gradient(layer):
    def run(x, edges):
        model = (mx.Input(x.shape[1:], edges.shape[1:]) >> layer >> mx.Pick(0)).build(
            seed=0, dtype="float64"
        )
        y = model((x, edges))
        incoming = np.zeros_like(y)
        incoming[:, :NODES] = y[:, :NODES]
        return y[:, :NODES], model.backprop((x, edges), incoming)[1].to_vector()

    x = np.concatenate([X, np.full((3, 5, 4), 1e6)], 1)
    edges = np.concatenate([np.full((3, 2, 9), -1), EDGES], 2)
    edges[:, 0, :3], edges[:, 1, 3:6] = 2, 4  # one end of -1 is enough
    for found, expected in zip(run(x, edges), run(X, EDGES), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-13)


def test_bad_graphs_are_refused():
    with pytest.raises(mx.ShapeError, match=r"edges of shape \(2, E\)"):
        mx.Input((5, 4), (7, 2)) >> mx.GCNConv(4, 3)
    with pytest.raises(mx.DataError, match=r"x\[1\] has 12"):
        (mx.Input((NODES, 4), (2, 40)) >> mx.GCNConv(4, 3)).build()((X, EDGES + 2))
