import math
from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from webapp.http import charts

HOSTILE = '<script>alert(1)</script>"&\x00'


def draw_all_charts(label, value=1.0):
    return [
        charts.draw_line_chart(label, {label: [(0, value), (1, 2)], "b": [(0.5, 1)]}, x_title="step"),
        charts.draw_bar_chart(label, [label, "b"], {label: [value, 2], "b": [None, 0]}),
        charts.draw_interval_chart(label, [(label, value, value - 1, value + 1), ("b", 0, 0, 0)]),
    ]


def test_labels_stay_text_and_nothing_breaks_the_content_security_policy():
    for chart in draw_all_charts(HOSTILE):
        nodes = list(ElementTree.fromstring(chart.replace("\x00", "")).iter())
        assert not {node.tag.rpartition("}")[2] for node in nodes} & {"script", "style"}
        assert not any("style" in node.attrib or "id" in node.attrib for node in nodes)
        assert [node.get("aria-label") for node in nodes if node.get("role") == "img"] == [HOSTILE[:-1] + " "]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(-1e12, 1e12) | st.sampled_from([math.nan, math.inf]))
def test_any_value_can_be_drawn(value):
    for chart in [
        *draw_all_charts("a", value),
        charts.draw_line_chart("flat", {"a": [(1, value), (2, value)], "b": [(1, 1)]}),
    ]:
        assert "<svg" in chart
        assert "nan" not in chart


def test_a_long_series_is_thinned_and_keeps_its_spike():
    chart = charts.draw_line_chart("Loss", {"loss": [(i, 900 if i == 31_337 else 1) for i in range(100_000)]})
    assert len(chart) < 15_000
    assert ">800<" in chart


def test_no_data_says_so():
    for chart in (
        charts.draw_line_chart("A", {"a": []}),
        charts.draw_bar_chart("A", [], {}),
        charts.draw_interval_chart("A", []),
    ):
        assert "nothing to draw" in chart
