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
