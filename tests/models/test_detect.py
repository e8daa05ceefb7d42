"""Prediction type, size and few-step defaults, from what files show."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from sdcli.kernels.devices import open_cpu
from sdcli.kernels.weights import Stored
from sdcli.models.containers.file import WeightsFile
from sdcli.models.errors import ModelError
from sdcli.models.identify.checkpoint import Checkpoint
from sdcli.models.identify.detect import detect_settings, record_of
from sdcli.models.load import load_model
from sdcli.models.probe import probe_prediction
from tests.models.support import save, save_folder, single_file_arrays
from tests.references.cases import ARCHITECTURES, small_model

EMPTY = np.empty(0, np.float32)
SGM_YAML = "model: {params: {denoiser_config: {params: {scaling_config: {target: sgm.denoiser_scaling.VScaling}}}}}"


def checkpoint(folder, name="model", markers=(), yaml=None, **fields):
    if yaml:
        (folder / f"{name}.yaml").write_text(yaml, encoding="utf-8")
    listed = {marker: Stored.of(marker, EMPTY) for marker in markers}
    return Checkpoint(name, name, "test", {}, listed, (SimpleNamespace(path=folder / f"{name}.ckpt"),), **fields)


def settled(family, *sources, override=None, probed=None):
    return detect_settings(
        ARCHITECTURES[family], sources, sources[-1], override, lambda: probed or pytest.fail("it was probed")
    )


PREDICTIONS = {
    "plain": ("sd1", {}, ("eps", False, 512)),
    "markers": ("sdxl", {"markers": ["v_pred", "ztsnr"]}, ("v", True, 1024)),
    "v-marker-alone": ("sdxl", {"markers": ["v_pred"]}, ("v", False, 1024)),
    "modelspec": (
        "sd1",
        {"metadata": {"modelspec.prediction_type": "v", "modelspec.resolution": "640x640"}},
        ("v", False, 640),
    ),
    "modelspec-768": ("sd2", {"metadata": {"modelspec.architecture": "stable-diffusion-v2-768-v"}}, ("v", False, 768)),
    "yaml": ("sd2", {"yaml": '\ufeffmodel:\r\n  params:\r\n    parameterization: "v"\r\n'}, ("v", False, 768)),
    "yaml-scaling": ("sdxl", {"yaml": SGM_YAML}, ("v", False, 1024)),
    "yaml-comment": ("sd2", {"yaml": "model:\n  params:\n    # parameterization: v\n    a: 1\n"}, ("eps", False, 512)),
    "yaml-of-something-else": ("sd1", {"yaml": "model: mine"}, ("eps", False, 512)),
    "sd-turbo": ("sd2", {"markers": ["conditioner.embedders.0.model.ln_final.weight"]}, ("eps", False, 512)),
    "lightning-1-step": ("sdxl", {"name": "sdxl_lightning_1step_x0"}, ("x0", False, 1024)),
    "sdxl-turbo": ("sdxl", {"name": "sd_xl_turbo_1.0_fp16"}, ("eps", False, 512)),
    "sdxl-turbo-with-a-version": ("sdxl", {"name": "stable-diffusion-xl-1.0-turbo-Q8_0"}, ("eps", False, 512)),
    "sdxl-turbo-in-one-word": ("sdxl", {"name": "SDXLturbo"}, ("eps", False, 512)),
    "lightning-in-training": ("sdxl", {"name": "tune_lightning_v1-step00002000"}, ("eps", False, 1024)),
    "early-folder": (
        "sd1",
        {"configs": {"unet": {"_diffusers_version": "0.6.0", "sample_size": 32}}},
        ("eps", False, 512),
    ),
    "small-folder": (
        "sd1",
        {"configs": {"unet": {"_diffusers_version": "0.10.2", "sample_size": 32}}},
        ("eps", False, 256),
    ),
    "turbo-merge": ("sdxl", {"name": "dreamshaperXL_v21TurboDPMSDE"}, ("eps", False, 1024)),
}


@pytest.mark.parametrize(("family", "evidence", "expected"), PREDICTIONS.values(), ids=list(PREDICTIONS))
def test_prediction_zero_snr_and_size(tmp_path, family, evidence, expected):
    settings = settled(family, checkpoint(tmp_path, **evidence))
    assert (settings.prediction, settings.zero_snr, settings.size) == expected


@pytest.mark.parametrize(
    ("family", "name", "expected"),
    [
        ("sd2", "sd-turbo", (4, 1, "euler_a", "simple")),
        ("sdxl", "sdxl-turbo", (4, 1, "euler_a", "simple")),
        ("sdxl", "sdxl_lightning_8step_unet", (8, 1, "euler", "simple")),
        ("sd2", "stable-diffusion-v2-1-turbo-Q8_0", (4, 1, "euler_a", "simple")),
        ("sdxl", "tuneV21Lightning_6Steps", (6, 1, "euler", "simple")),
        ("sdxl", "tune_lightning_v2-step00002000", (4, 1, "euler", "simple")),
        ("sdxl", "lightning-epoch=3-step=500", (4, 1, "euler", "simple")),
        ("sdxl", "sdxl_turbocharged", (None,) * 4),
        ("lcm", "any", (4, 8, "lcm", "lcm")),
        ("sd1", "dreamshaper_8LCM", (4, 1, "lcm", "lcm")),
        ("sd1", "lightning-storms", (None,) * 4),
        ("sdxl", "turbocharged_10steps", (None,) * 4),
    ],
)
def test_few_step_defaults(tmp_path, family, name, expected):
    settings = settled(family, checkpoint(tmp_path, name))
    assert (settings.steps, settings.cfg_scale, settings.sampler, settings.scheduler) == expected


@pytest.mark.parametrize(
    ("family", "cells", "prediction", "steps"),
    [("sd2", 64, "epsilon", 4), ("sdxl", 64, "epsilon", 4), ("sdxl", 128, "epsilon", None), ("sd2", 64, "v", None)],
)
def test_a_turbo_folder_under_another_name(tmp_path, family, cells, prediction, steps):
    scheduler = {"timestep_spacing": "trailing", "prediction_type": prediction}
    folder = checkpoint(tmp_path, configs={"scheduler": scheduler, "unet": {"sample_size": cells}})
    assert settled(family, folder).steps == steps


def test_a_converted_file_s_name_changes_nothing(tmp_path):
    plain = settled("sdxl", checkpoint(tmp_path))
    renamed = settled("sdxl", checkpoint(tmp_path, "sdxl-turbo", metadata=record_of(plain)))
    assert replace(renamed, reasons={}) == replace(plain, reasons={})


def test_a_unet_s_folder_brings_its_pipeline_s_settings(tmp_path):
    configs = {"scheduler/scheduler_config.json": {"prediction_type": "v_prediction"}}
    unet = save_folder(tmp_path / "tuned", configs=configs) + "/unet"
    assert load_model("demo", diffusion_model=unet).settings.prediction == "v"
    with pytest.raises(ModelError, match="only a UNet"):
        load_model(unet)


@pytest.mark.parametrize("yaml", ["model: [", "[" * 2000, "#" * 100_000], ids=["unclosed", "deep", "long"])
def test_a_yaml_that_cannot_be_read_is_not_passed_over(tmp_path, yaml):
    with pytest.raises(ModelError, match=r"cannot read .*model.yaml"):
        settled("sd1", checkpoint(tmp_path, yaml=yaml))


def test_a_vae_made_for_another_family_is_pointed_out(tmp_path):
    settings = settled("sdxl", checkpoint(tmp_path), checkpoint(tmp_path, configs={"vae": {"latent_channels": 4}}))
    assert settings.choices()[-1] == "latent scale 0.18215 (the VAE's own: it may not be made for SDXL)"


def test_an_override_needs_no_evidence(tmp_path):
    settings = settled("sd2", checkpoint(tmp_path), override="v")
    assert settings.describe() == "v-prediction (as asked), 768 px (usual for SD 2.x with v)"


def test_an_unmarked_sd2_file_is_probed(tmp_path):
    assert [settled("sd2", checkpoint(tmp_path), probed=kind).size for kind in ("eps", "v")] == [512, 768]


def test_a_lone_unet_takes_the_markers_that_it_lost_but_no_few_step_name(tmp_path):
    whole = checkpoint(tmp_path, "sdxl-turbo", markers=["v_pred", "ztsnr"])
    settings = settled("sdxl", checkpoint(tmp_path, "unet"), whole)
    assert (settings.prediction, settings.zero_snr, settings.steps, settings.size) == ("v", True, None, 1024)


def test_a_unet_that_lost_no_markers_takes_none(tmp_path):
    marked = save(tmp_path / "marked.safetensors", single_file_arrays() | {"v_pred": EMPTY, "ztsnr": EMPTY})
    plain = save(tmp_path / "plain.safetensors", single_file_arrays())
    assert load_model(marked, diffusion_model=plain).settings == load_model(plain).settings
    whole = checkpoint(tmp_path, markers=["v_pred"])
    assert settled("sdxl", checkpoint(tmp_path, "sdxl_lightning_4step_unet"), whole).prediction == "eps"


def test_what_a_file_asks_for_in_vain_is_said(tmp_path):
    arrays = single_file_arrays() | {"ztsnr": EMPTY}
    table = next(name for name in arrays if "token_embedding" in name)
    arrays[table] = np.concatenate([arrays[table], arrays[table][:1]])
    settings = load_model(save(tmp_path / "a.safetensors", arrays)).settings
    assert not settings.zero_snr
    assert "no zero terminal SNR (eps cannot follow the ztsnr marker)" in settings.choices()
    assert "words added to it are not read" in settings.describe()
    assert "words added" not in load_model("demo").settings.describe()


def test_evidence_is_found_in_real_files(tmp_path):
    marked = load_model(save(tmp_path / "a.safetensors", single_file_arrays() | {"v_pred": EMPTY, "ztsnr": EMPTY}))
    assert marked.settings.choices()[:2] == ["v-prediction (the v_pred marker)", "zero terminal SNR (the ztsnr marker)"]
    configs = {
        "scheduler/scheduler_config.json": {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True},
        "unet/config.json": {"sample_size": 96},
        "vae/config.json": {"scaling_factor": 0.13025},
    }
    settings = load_model(save_folder(tmp_path / "folder", configs=configs)).settings
    assert (settings.prediction, settings.zero_snr, settings.size, settings.latent_scale) == ("v", True, 768, 0.13025)


def test_the_probe_reads_the_unet_s_answer_and_remembers_it(tmp_path):
    def answering(value):
        model = small_model("tiny-sd")
        named = dict(model.weights.named)
        named["unet.conv_out.weight"] = named["unet.conv_out.weight"].scaled(0)
        named["unet.conv_out.bias"] = replace(
            named["unet.conv_out.bias"], stored=Stored.of("b", np.full(4, value, "f"))
        )
        return replace(model, weights=replace(model.weights, named=named))

    (file := tmp_path / "unet").write_text("one")
    assert probe_prediction(answering(-0.6), [WeightsFile(file)], open_cpu) == "v"
    assert probe_prediction(answering(-0.4), [WeightsFile(file)], pytest.fail) == "v"
    file.write_text("another")
    assert probe_prediction(answering(-0.4), [WeightsFile(file)], open_cpu) == "eps"
