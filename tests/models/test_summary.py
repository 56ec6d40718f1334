from xml.etree import ElementTree

import minidx as mx

NET = mx.Linear(40, 30) >> mx.Residual(mx.Frozen(mx.Dense(30, 30))) >> mx.ReLU()
TABLE = """\
         Layer                   Output  Parameters
---------------------------------------------------
         Input                   (40,)
0        Linear(40, 30)          (30,)        1,230
1.inner  Dense(30, 30) (frozen)  (30,)          900
1        Residual                (30,)
2        ReLU()                  (30,)
---------------------------------------------------
         Total                                2,130"""


def test_the_table_prints_as_itself():
    summary = NET.build(backend="numpy").summary()
    assert summary == repr(summary) == TABLE


def test_a_notebook_gets_the_same_cells_as_text():
    class Marked(mx.SameShape[mx.NoGrads], abstract=True):
        mark: str

        def forward(self, x, scope):
            return x

    summary = (NET >> Marked("<b>&")).build(backend="numpy").summary()
    table = ElementTree.fromstring(summary._repr_html_())
    rows = [[cell.text or "" for cell in row] for row in table.iter("tr")]
    assert rows[2] == ["0", "Linear(40, 30)", "(30,)", "1,230"]
    assert rows[-2][1] == "Marked('<b>&')"


def test_a_repeated_ensemble_member_gets_one_row():
    wide, narrow = (mx.Linear(2, n) >> mx.ReLU() >> mx.Linear(n, 1) for n in (4, 3))
    net = mx.Ensemble(wide, narrow, mx.Frozen(narrow), wide, mx.Frozen(narrow)) >> mx.Average()
    model = net.build(backend="numpy")
    rows = [" ".join(line.split()) for line in model.summary().splitlines()]
    assert rows[11:15] == [
        "0.2.2 Linear(3, 1) (frozen) (1,) 4",
        "0.3 Same layers as 0.0 (1,) 17",
        "0.4 Same layers as 0.2 (1,) 13",
        "0 Ensemble (5, 1)",
    ]
    assert "Same layers as 2 " in model.part(0).summary()
