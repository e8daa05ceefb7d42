"""--precision, and drawing again after an overflow. The CPU never sums in fp16, so a back end stands in for a card."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import sdcli
from sdcli import Request
from sdcli.errors import NumericError
from sdcli.kernels import devices
from sdcli.kernels.cpu import int8_product
from sdcli.kernels.cpu.executor import CpuBackend
from sdcli.pictures.metadata import read_metadata
from tests.sdcli import serving
from tests.sdcli.batching import BATCH, manifest, write_jobs
from tests.sdcli.support import QUICK, TINY, psnr, same_pixels

FOX = ["txt2img", *QUICK, "-p", "a fox", "-s", 1]
INT8 = ["--precision", "int8"]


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

        layers = [layer._replace(half_sums=self.precisions[layer.stage] == "fp16") for layer in plan.layers]
        plan = SimpleNamespace(layers=layers, memory=plan.memory, concessions=[])
        return replace(loaded, programs={**loaded.programs, "decode": decode}, plan=plan)


def engine_that_fails(times, monkeypatch, notices):
    monkeypatch.setattr(devices, "open_cpu", lambda: Overflowing(times))
    return sdcli.load("demo", device="cpu", notify=notices.append)


@pytest.mark.parametrize(("precision", "others"), [("fp16", "fp16"), ("fp32-sums", "fp32-sums"), ("int8", "fp16")])
def test_each_stage_s_precision(demo, precision, others):
    more = {"init_img": serving.scene(), "hires": True, "upscale_model": "seeded:x4plus"}
    stages = demo.job(Request(**TINY, **more, precision=precision)).stages
    want = {"text": "fp32-sums", "sampling": precision, "hires": precision}
    want |= dict.fromkeys(["encode", "decode", "upscale"], others)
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


def test_an_overflow_under_int8_is_drawn_again_without_it(demo, monkeypatch):
    monkeypatch.setattr(int8_product, "multiply", lambda op, shape, *_: np.full(shape, np.nan, np.float32))
    notices = []
    result = sdcli.load("demo", device="cpu", notify=notices.append).generate(Request(**TINY, precision="int8"))
    [picture], [notice] = result.pictures, notices
    assert same_pixels(picture.image, demo.generate(Request(**TINY)).pictures[0].image)
    assert picture.record().settings["precision"] == "fp32-sums" and result.report.int8_layers == 0
    assert "under --precision int8" in notice and "fp32-sums" in result.report.concessions[0]


def test_int8_is_reported_recorded_and_repeated(cli):
    plain, rounded = cli(*FOX, "-o", "plain.png"), cli(*FOX, *INT8, "-o", "int8.png")
    assert "int8" not in plain.out and "layers of the UNet ran in int8" in rounded.out
    assert 35 < psnr("plain.png", "int8.png") < 70

    text = read_metadata(Path("int8.png")).parameters
    assert "Precision: int8" in text and "Precision" not in read_metadata(Path("plain.png")).parameters
    Path("int8.txt").write_text(text)
    for source in "int8.png", "int8.txt":
        assert cli("txt2img", "-m", "demo", "--from", source, "-o", "again.png", "--overwrite").status == 0
        assert same_pixels("again.png", "int8.png")


def test_a_saved_int8_changes_no_earlier_picture_and_stops_no_upscaler(cli, webui_folder, monkeypatch):
    cli(*FOX, "-o", "plain.png")
    Path("config.toml").write_text("precision = 'int8'")
    monkeypatch.setenv("SDCLI_CONFIG", "config.toml")
    assert cli(*FOX, "--json").json["int8_layers"] > 0
    for earlier in "plain.png", Path(__file__).parent / "stored/drawn-version-1.png":
        assert cli("txt2img", *QUICK, "--from", earlier, "--json").json["int8_layers"] == 0
    upscaler = webui_folder / "models/ESRGAN/double.safetensors"
    assert cli("upscale", "-i", "plain.png", "--upscale-model", upscaler, "--json").json["int8_layers"] == 0


def test_precisions_never_share_the_card(demo):
    requests = [Request(**TINY, precision=precision) for precision in ("int8", "int8", "fp16", "int8")]
    together = list(sdcli.load("demo", device="cpu", batch_size=4).stream_many(requests))
    assert [outcome.report.int8_layers > 0 for outcome in together] == [True, True, False, True]
    for request, outcome in zip(requests, together, strict=True):
        assert same_pixels(outcome.picture().image, demo.generate(request).pictures[0].image)


def test_a_batch_in_another_precision_is_not_taken_as_done(cli):
    write_jobs({"seed": 1}, {"seed": 2, "precision": "fp16"})
    cli(*BATCH)
    again = cli(*BATCH, *INT8, "--json").json
    assert again["skipped"] == 1 and [image["seed"] for image in again["images"]] == [1] and again["int8_layers"] > 0
    assert again["images"][0]["path"].endswith(tuple(entry["file"] for entry in manifest()))


def test_a_server_s_int8_is_a_default_for_front_ends_alone(cli, tmp_path, monkeypatch):
    pytest.importorskip("fastapi")
    monkeypatch.setenv("SDCLI_API_KEY", serving.KEY)
    with serving.running(tmp_path, "-m", "demo", *INT8) as server:
        texts = [
            server.post("txt2img", serving.SMALL | more).info["infotexts"][0] for more in ({}, {"precision": "fp16"})
        ]
        counts = [cli(*FOX, *more, "--server", server.url, "--json").json["int8_layers"] for more in (INT8, [])]
    assert ["Precision: int8" in text for text in texts] == [count > 0 for count in counts] == [True, False]


def test_plan_shows_the_int8_layers(cli):
    command = ["plan", *QUICK, "--device", "cpu", "--control-net", "demo", "--control-image", "scene.png"]
    serving.scene().save("scene.png")
    planned = cli(*command, *INT8, "--json").json
    rounded = [layer for layer in planned["layers"] if "int8" in layer["detail"]]
    assert len(rounded) == planned["int8_layers"] > cli(*command[:-4], *INT8, "--json").json["int8_layers"] > 0
    assert {layer["stage"] for layer in rounded} == {"sampling"}
    assert "in int8" in cli(*command, *INT8).out and "int8" not in cli(*command, "--layers").out


def test_bench_unet_takes_int8(cli, monkeypatch):
    monkeypatch.setattr("sdcli.bench.networks.SAMPLES", 1)
    ran = cli("bench", "unet", *QUICK[:6], *INT8, "--conv-method", "auto", "--profile")
    assert "64x64, int8" in ran.out and "conv1: int8" in ran.out


@pytest.mark.parametrize("command", [["upscale", "-i", "absent.png"], ["bench", "upscale"], ["bench", "vae"]])
def test_commands_with_no_unet_refuse_int8(cli, command):
    ran = cli(*command, *INT8)
    assert ran.status == 2 and "for the UNet alone" in ran.err
