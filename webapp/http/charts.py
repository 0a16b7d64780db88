"""Charts as inline SVG that a strict Content Security Policy allows: pygal places the marks, charts.css paints them.

The legend and the axis titles are HTML, so that they wrap on a narrow screen.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString, mark_safe

Point = tuple[float, float]
Formatter = Callable[[float], str]

WIDTH, HEIGHT, ROW_HEIGHT, FONT_SIZE = 480, 230, 22, 14
COLOURS = 8  # as many as charts.css has
MAX_POINTS = 240  # per series: one for every other unit of width
MAX_DOTTED = 12  # a series this short shows its points
MAX_LABEL = 22


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def format_percent(value: float) -> str:
    return f"{round(value * 100, 1):g}%"


def draw_line_chart(
    title: str,
    series: Mapping[str, Iterable[Point]],
    *,
    x_title: str = "",
    y_title: str = "",
    value_format: Formatter = format_number,
) -> SafeString:
    """One line per series of (x, y) points. Points that are not finite are left out."""
    finite_series = {
        name: _sample_points([point for point in points if _is_finite(*point)]) for name, points in series.items()
    }
    xs = [x for points in finite_series.values() for x, _ in points]
    if not xs:
        return _render_empty_chart(title)
    chart = _create_chart("XY", value_formatter=value_format)
    if all(x == int(x) for x in xs):
        chart.x_labels = _compute_integer_ticks(int(min(xs)), int(max(xs)))
    for name, points in finite_series.items():
        chart.add(_sanitize_label(name), points, show_dots=len(points) <= MAX_DOTTED)
    return _render_figure(chart, title, list(series), x_title, y_title)


def draw_bar_chart(
    title: str,
    labels: Sequence[object],
    series: Mapping[str, Sequence[float | None]],
    *,
    x_title: str = "",
    y_title: str = "",
    value_format: Formatter = format_number,
) -> SafeString:
    """A group of bars per label, one bar from each series. For a histogram, the labels name the bins."""
    if not any(_is_finite(value) for values in series.values() for value in values):
        return _render_empty_chart(title)
    names = [_sanitize_label(label) for label in labels]
    max_label_width = min(max(map(len, names), default=1), 8) + 1
    label_stride = math.ceil(len(names) * max_label_width * 0.6 * FONT_SIZE / (WIDTH - 60)) or 1
    chart = _create_chart("Bar", value_formatter=value_format, rounded_bars=2, show_minor_x_labels=False)
    chart.x_labels, chart.x_labels_major_every = names, label_stride
    chart.truncate_label = max(8, int((WIDTH - 60) * label_stride / max(len(names), 1) / (0.6 * FONT_SIZE)))
    for name, values in series.items():
        chart.add(
            _sanitize_label(name),
            [
                {"value": value, "label": f"{label}, {_sanitize_label(name)}: {value_format(value)}"}
                if value is not None and _is_finite(value)
                else None
                for label, value in zip(names, values, strict=True)
            ],
        )
    return _render_figure(chart, title, list(series), x_title, y_title)


def draw_interval_chart(
    title: str,
    rows: Iterable[tuple[object, float, float, float]],
    *,
    x_title: str = "",
    value_format: Formatter = format_number,
) -> SafeString:
    """A point inside its range for each (label, value, low, high), from the top down."""
    finite_rows = [
        (_sanitize_label(label), value, low, high) for label, value, low, high in rows if _is_finite(value, low, high)
    ]
    if not finite_rows:
        return _render_empty_chart(title)
    chart = _create_chart("XY", x_value_formatter=value_format, max_scale=4, classes=["intervals"])
    chart.height, chart.range = ROW_HEIGHT * len(finite_rows) + 44, (0.5, len(finite_rows) + 0.5)
    chart.y_labels = [
        {"value": len(finite_rows) - i, "label": _truncate_label(row[0])} for i, row in enumerate(finite_rows)
    ]
    chart.value_formatter = lambda y: finite_rows[len(finite_rows) - round(y)][0]
    chart.allow_interruptions = True
    ranges, points = [], []
    for i, (label, value, low, high) in enumerate(finite_rows):
        y = len(finite_rows) - i
        ranges += [(low, y), (high, y), (None, None)]
        text = f"{label}: {value_format(value)} ({value_format(low)} to {value_format(high)})"
        points.append({"value": (value, y), "label": text})
    chart.add("", ranges, show_dots=False).add("", points, stroke=False)
    return _render_figure(chart, title, [], x_title, "")


def _is_finite(*values: float | None) -> bool:
    return all(value is not None and math.isfinite(value) for value in values)


def _sanitize_label(label: object) -> str:
    """XML has no way to write a control character."""
    return "".join(character if character.isprintable() else " " for character in str(label))


def _truncate_label(label: str) -> str:
    """Cut the middle, since related models' names differ at the end."""
    return label if len(label) <= MAX_LABEL else f"{label[: MAX_LABEL // 2]}…{label[1 - MAX_LABEL // 2 :]}"


def _sample_points(points: list[Point]) -> list[Point]:
    """Keep both ends, and the lowest and highest point of each stretch, so that a spike stays visible."""
    if len(points) <= MAX_POINTS:
        return points
    size = math.ceil(2 * len(points) / MAX_POINTS)
    ys = [y for _, y in points]
    keep = {0, len(points) - 1}
    for start in range(0, len(points), size):
        window = ys[start : start + size]
        keep.update(start + window.index(extreme(window)) for extreme in (min, max))
    return [points[i] for i in sorted(keep)]


def _compute_integer_ticks(low: int, high: int) -> list[int]:
    """Round whole numbers for an axis of steps or counts, where pygal would put halves."""
    power = 10 ** int(math.log10(max((high - low) / 5, 1)))
    step = next(power * k for k in (1, 2, 5, 10) if high - low <= 5 * power * k)
    return list(range(-(-low // step) * step, high + 1, step))


def _create_chart(kind: str, **options: Any) -> Any:
    import pygal
    from pygal.style import Style

    defaults = {
        "width": WIDTH,
        "height": HEIGHT,
        "margin": 8,
        "margin_right": 28,
        "spacing": 8,
        "min_scale": 3,
        "max_scale": 6,
        "dots_size": 3,
        "truncate_label": -1,
        "show_legend": False,
        "x_value_formatter": format_number,
        "style": Style(label_font_size=FONT_SIZE, major_label_font_size=FONT_SIZE),
    }
    return getattr(pygal, kind)(css=[], js=[], **defaults | options)


def _render_figure(chart: Any, title: str, legend: list[str], x_title: str, y_title: str) -> SafeString:
    from pygal.etree import etree

    root = chart.render_tree()
    for parent in list(root.iter("*")):
        for child in list(parent):
            if child.tag == "desc" and child.get("class") == "label":
                child.tag = "title"  # which a browser shows on hover
            elif child.tag not in ("g", "path", "rect", "circle", "text", "title") or child.get("style"):
                parent.remove(child)
    root.find("title").text = _sanitize_label(title)
    root.attrib.pop("id")
    root.attrib.update({"role": "img", "aria-label": _sanitize_label(title)})
    keys = [(i % COLOURS, name) for i, name in enumerate(legend)] if len(legend) > 1 else []
    for node in root.iter("g"):
        if node.get("class", "").startswith("series "):
            node.set("class", f"series color-{int(node.get('class').rpartition('-')[2]) % COLOURS}")
    return format_html(
        '<figure class="chart"><div class="chart-key"><span class="chart-axis">{}</span>{}</div>{}'
        '<div class="chart-axis">{}</div></figure>',
        y_title,
        format_html_join("", '<span class="chart-name color-{}">{}</span>', keys),
        mark_safe(etree.tostring(root, encoding="unicode")),
        x_title,
    )


def _render_empty_chart(title: str) -> SafeString:
    return format_html('<p class="chart-empty">{}: nothing to draw yet.</p>', title)
