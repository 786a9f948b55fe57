from contextlib import closing
from xml.etree import ElementTree

import pytest

from outsize.reporting.charts import Chart, svg
from outsize.training.metrics import Metrics


def drawn(text):
    """The points of each line, in pixels, and the chart's words."""
    root = ElementTree.fromstring(text)
    paths = [each.get("d").split() for each in root.findall(".//{*}path")]
    lines = [[*zip(map(float, d[1::3]), map(float, d[2::3]), strict=True)] for d in paths]
    return lines, [each.text for each in root.findall(".//{*}text")]


def test_points_lie_in_proportion_and_names_stay_text():
    name = "</text><script>$x$ & é"
    (line, mark), words = drawn(svg(Chart({name: [(0, 0), (1, 3), (4, 1)]}, name, 4, mark=1)))
    (x0, y0), (x1, y1), (x2, y2) = line
    assert ((x2 - x0) / (x1 - x0), (y1 - y0) / (y2 - y0)) == pytest.approx((4, 3))
    assert y1 < y0
    assert {x for x, _ in mark} == {x1}
    assert words.count(name) == 2


@pytest.mark.parametrize("values", [[], [0, 0], [1e-40, 2e-40], [-3e38, 3e38], [5]], ids=str)
def test_no_values_stop_a_run(values):
    lines = {str(n): list(enumerate(values)) for n in range(16)}
    assert "step" in drawn(svg(Chart(lines, "step", 2)))[1]


@pytest.mark.parametrize(("steps", "points"), [(6, [6, 2]), (3000, [1000, 1000])])
def test_a_runs_plot_has_its_steps_or_their_means(tmp_path, steps, points):
    with closing(Metrics(tmp_path, 0, steps, "loss")) as metrics:
        for step in range(1, steps + 1):
            metrics.add({"step": step, "loss": 1 / step} | ({} if step % 3 else {"eval_loss": 1}))
        metrics.plot()
    assert [*map(len, drawn((tmp_path / "loss.svg").read_text())[0])] == points
