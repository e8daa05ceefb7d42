from xml.etree import ElementTree

import pytest

from benchmarks import report

TIMES = {
    "step": {"eager": 32, "eager, CUDA graph": 10, "compiled": 7, "compiled, CUDA graph": 6, "sdcli": 4},
    "decode": {"eager": 30, "eager, CUDA graph": 25, "sdcli": 5},
}


def test_table_gives_ratios_and_marks_what_is_missing():
    assert report.table(TIMES).splitlines()[2:4] == [
        "| step | 32.00 | 10.00 | 6.00 | 4.00 (2.50x, 1.50x) |",
        "| decode | 30.00 | 25.00 | - | 5.00 (5.00x, -) |",
    ]


def test_bars_are_as_long_as_the_speed_against_the_best_peer():
    svg = ElementTree.fromstring(report.chart({"step": TIMES["step"]}, "A <card> & more"))

    widths = [float(bar.get("width")) for bar in svg.findall("{*}rect")]
    assert [width / widths[1] for width in widths] == pytest.approx([1.5, 1, 0.6, 6 / 32], abs=0.01)
    assert "A <card> & more" in svg[0].text
