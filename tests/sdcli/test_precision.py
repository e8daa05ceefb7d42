"""Drawing again after an overflow. The CPU never sums in fp16, so a back end stands in for a card that does."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import sdcli
from sdcli import Request
from sdcli.errors import NumericError
from sdcli.kernels import devices
from sdcli.kernels.cpu.executor import CpuBackend
from tests.sdcli.support import TINY, same_pixels


class Overflowing(CpuBackend):
    """Its first decodes give infinity."""

    def __init__(self, failures):
        super().__init__()
        self.failures = failures

    def plan(self, stages):
        self.precisions = {name: stage.precision for name, stage in stages.items()}
        return super().plan(stages)

    def load(self, plan, progress=None):
        loaded = super().load(plan, progress)

        def decode(**inputs):
            self.failures -= 1
            return {"picture": loaded.programs["decode"](**inputs)["picture"] + (np.inf if self.failures >= 0 else 0)}

        layers = [replace(layer, half_sums=self.precisions[layer.stage] == "fp16") for layer in plan.layers]
        plan = SimpleNamespace(layers=layers, memory=plan.memory, concessions=[])
        return replace(loaded, programs={**loaded.programs, "decode": decode}, plan=plan)


def engine_that_fails(times, monkeypatch, notices):
    monkeypatch.setattr(devices, "open_cpu", lambda: Overflowing(times))
    return sdcli.load("demo", device="cpu", notify=notices.append)


@pytest.mark.parametrize("precision", ["fp16", "fp32-sums"])
def test_text_is_always_summed_in_fp32(demo, precision):
    stages = demo.job(Request(**TINY, hires=True, precision=precision)).stages
    want = {"text": "fp32-sums"} | dict.fromkeys(["sampling", "hires", "decode"], precision)
    assert {name: stage.precision for name, stage in stages.items()} == want


def test_only_the_picture_that_overflowed_is_drawn_again(demo, monkeypatch):
    request, notices = Request(**TINY, batch_count=2), []
    want = demo.generate(request).pictures
    result = engine_that_fails(1, monkeypatch, notices).generate(request)
    assert all(same_pixels(a.image, b.image) for a, b in zip(result.pictures, want, strict=True))
    assert [picture.record().settings["precision"] for picture in result.pictures] == ["fp32-sums", "fp16"]
    [notice], [concession] = notices, result.report.concessions
    assert "Seed 1 " in notice and "fp32-sums" in concession


@pytest.mark.parametrize(("precision", "failures", "retries"), [("fp16", 2, 1), ("fp32-sums", 1, 0)])
def test_infinity_from_fp32_sums_is_an_error(monkeypatch, precision, failures, retries):
    notices = []
    with pytest.raises(NumericError, match="decode stage"):
        engine_that_fails(failures, monkeypatch, notices).generate(Request(**TINY, precision=precision))
    assert len(notices) == retries
