"""Detecting a model's prediction type, size and few-step defaults from its files, with the reason for each."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, get_args

from sdcli.models.errors import ModelError
from sdcli.models.families import SD1, SD2, SDXL
from sdcli.models.identify.architecture import INPAINTING_INPUTS, Architecture
from sdcli.models.identify.checkpoint import Checkpoint
from sdcli.models.identify.sidecar import yaml_prediction
from sdcli.models.networks.vae import DOWNSCALE
from sdcli.models.settings import Prediction, Settings
from sdcli.models.tokenizer import VOCABULARY

FORMAT_VERSION = 1  # of the record that `convert` leaves in a file's metadata
_VERSION_KEY, _RECORD_KEY = "sdcli.format_version", "sdcli.settings"
_RECORDED = "recorded by sdcli convert"
_RECORD_TYPES: dict[str, Callable[[Any], bool]] = {
    "prediction": lambda value: value in get_args(Prediction),
    "zero_snr": lambda value: type(value) is bool,
    "size": lambda value: type(value) is int and 64 <= value <= 8192,
    "latent_scale": lambda value: type(value) is float and 0 < value < 100,
    "steps": lambda value: value is None or (type(value) is int and value > 0),
    "cfg_scale": lambda value: value is None or (type(value) in (int, float) and 0 <= value < 100),
    "sampler": lambda value: value is None or type(value) is str,
    "scheduler": lambda value: value is None or type(value) is str,
}
_PREDICTIONS: dict[str, Prediction] = {"epsilon": "eps", "eps": "eps", "v": "v", "v_prediction": "v", "sample": "x0"}
_STEPS = re.compile(r"(?i)(?<![v\d])([1-9]\d?)[-_ ]?step(?!s?[\d=])")  # "8step", but not a trainer's "v1-step00002000"


def detect_settings(
    architecture: Architecture,
    sources: Sequence[Checkpoint],
    vae: Checkpoint,
    override: Prediction | None,
    probe: Callable[[], Prediction],
) -> Settings:
    """`sources` is the UNet's checkpoint, then the rest of the model's if that is another."""
    family, own = architecture.family, sources[0]
    settings = _few_step(architecture, own)
    words = sources[-1].tensors.get("text.embeddings.token_embedding.weight")
    if words and words.shape[:1] > (VOCABULARY,):  # trainers append rows, which our tokenizer never reaches
        why = "words added to it are not read: give their embeddings to --embd-dir"
        settings = _with_reason(settings, "vocabulary", why)

    # A UNet-only file has lost its v_pred and ztsnr markers, so those of `-m` count. Turbo and Lightning never had any.
    if set(own.networks) - {"unet"} or _is_sdxl_turbo(own) or re.match(r" sd ?xl ?lightning ", _words(own)):
        sources = [own]

    def predictions() -> Iterator[tuple[Prediction, str]]:
        if override:
            yield override, "as asked"
        yield from _stated_predictions(own)
        if settings.prediction == "x0":
            yield "x0", "SDXL-Lightning in one step"
        if family is SD2 and own.files:
            yield from _sd2_predictions(architecture, own, settings)
            yield probe(), "by a trial run of the UNet"
        for source in sources[1:]:
            yield from ((kind, f"{why}, in {source.name}") for kind, why in _stated_predictions(source))
        yield "eps", "nothing says otherwise"

    prediction, why = next(predictions())
    settings = _with_reason(settings, "prediction", why, prediction=prediction)
    schedule_sources = sources[:1] if next(_stated_predictions(own), None) else sources
    if why := next(filter(None, map(_zero_snr, schedule_sources)), ""):
        usable = prediction != "eps"  # at zero SNR, predicted noise says nothing about the picture
        settings = _with_reason(settings, "zero_snr", why if usable else f"eps cannot follow {why}", zero_snr=usable)

    if "size" not in settings.reasons:
        usual = (768, "usual for SD 2.x with v") if (family, prediction) == (SD2, "v") else None
        stated = next(filter(None, map(_stated_size, sources[:1] if family is SD2 else sources)), None)
        size, why = stated or usual or (family.size, f"usual for {family.title}")
        settings = _with_reason(settings, "size", why, size=size)

    config = vae.configs.get("vae")  # those older than SDXL leave the scale out
    scale = config.get("scaling_factor", SD1.latent_scale) if config else _record(vae).get("latent_scale")
    if _RECORD_TYPES["latent_scale"](scale) and scale != family.latent_scale:
        why = f"the VAE's own: it may not be made for {family.title}"
        settings = _with_reason(settings, "latent_scale", why, latent_scale=scale)
    return settings


def record_of(settings: Settings) -> dict[str, str]:
    """Metadata from which `detect_settings` makes the same choices, whatever the file is called."""
    record = {key: value for key, value in asdict(settings).items() if key in _RECORD_TYPES}
    metadata = {_VERSION_KEY: str(FORMAT_VERSION), _RECORD_KEY: json.dumps(record)}
    if settings.prediction != "x0":
        metadata["modelspec.prediction_type"] = "v" if settings.prediction == "v" else "epsilon"
    return metadata


def _record(checkpoint: Checkpoint) -> dict[str, Any]:
    if (version := checkpoint.metadata.get(_VERSION_KEY)) is None:
        return {}
    if version != str(FORMAT_VERSION):
        raise ModelError(f"{checkpoint.label} has format version {version:.20}, from a later sdcli: upgrade to read it")
    try:
        record = json.loads(checkpoint.metadata[_RECORD_KEY])
        if all(valid(record[key]) for key, valid in _RECORD_TYPES.items()):
            return dict(record)
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise ModelError(f"{checkpoint.label} is damaged: its {_RECORD_KEY} cannot be read")


def _with_reason(settings: Settings, key: str, reason: str, **changes: Any) -> Settings:
    return replace(settings, reasons={**settings.reasons, key: reason}, **changes)


def _stated_predictions(checkpoint: Checkpoint) -> Iterator[tuple[Prediction, str]]:
    """Best evidence first."""
    if yaml_prediction(checkpoint.files) == "v":
        yield "v", "the .yaml beside the file"
    if record := _record(checkpoint):
        yield record["prediction"], _RECORDED
    if "v_pred" in checkpoint.listed:
        yield "v", "the v_pred marker"
    if scheduler := checkpoint.configs.get("scheduler"):
        kind = str(scheduler.get("prediction_type") or "epsilon")
        if kind not in _PREDICTIONS:
            raise ModelError(f"{checkpoint.label} predicts {kind:.60}, which sdcli does not run")
        yield _PREDICTIONS[kind], "the scheduler's configuration"
    if (kind := checkpoint.metadata.get("modelspec.prediction_type", "")) in _PREDICTIONS:
        yield _PREDICTIONS[kind], "modelspec metadata"


def _sd2_predictions(
    architecture: Architecture, checkpoint: Checkpoint, settings: Settings
) -> Iterator[tuple[Prediction, str]]:
    """SD 2's two kinds have the same tensors and no marker."""
    modelspec = checkpoint.metadata.get("modelspec.architecture", "")
    if modelspec.startswith(("stable-diffusion-v2-768-v", "stable-diffusion-v2-512")):
        yield "v" if "768-v" in modelspec else "eps", "modelspec metadata"
    if yaml_prediction(checkpoint.files) == "eps":
        yield "eps", "the .yaml beside the file"
    if architecture.unet.inputs == INPAINTING_INPUTS:
        yield "eps", "SD 2.x inpainting"
    if _is_sd_turbo(checkpoint):
        yield "eps", settings.reasons["few_step"]


def _zero_snr(checkpoint: Checkpoint) -> str | None:
    if record := _record(checkpoint):
        return _RECORDED if record["zero_snr"] else None
    if checkpoint.configs.get("scheduler", {}).get("rescale_betas_zero_snr") is True:
        return "the scheduler's configuration"
    return "the ztsnr marker" if "ztsnr" in checkpoint.listed else None


def _stated_size(checkpoint: Checkpoint) -> tuple[int, str] | None:
    if record := _record(checkpoint):
        return record["size"], _RECORDED
    config = checkpoint.configs.get("unet", {})
    cells, early = config.get("sample_size"), re.match(r"0\.[0-8]\.", str(config.get("_diffusers_version")))
    # Before 0.9, diffusers wrote 32 for models of 512 px.
    if type(cells) is int and _RECORD_TYPES["size"](cells * DOWNSCALE) and not (early and cells < 64):
        return cells * DOWNSCALE, "the UNet's configuration"
    square = re.fullmatch(r"(\d{2,4})x\1", checkpoint.metadata.get("modelspec.resolution", ""))
    return (int(square[1]), "modelspec metadata") if square and _RECORD_TYPES["size"](int(square[1])) else None


def _words(checkpoint: Checkpoint) -> str:
    """Its name in lower case, with a space round each word: "DreamShaperXL_4Step" gives " dream shaper xl 4 step "."""
    name = f"{checkpoint.name} {checkpoint.metadata.get('modelspec.architecture', '')}"
    return " " + " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name[:500])).lower() + " "


def _is_sd_turbo(checkpoint: Checkpoint) -> bool:
    """SD-Turbo is the only SD 2 checkpoint whose text encoder has SDXL's prefix."""
    by_names = "conditioner.embedders.0.model.ln_final.weight" in checkpoint.listed
    return by_names or bool(re.search(r" (?:sd)?turbo ", _words(checkpoint))) or _has_turbo_configuration(checkpoint)


def _is_sdxl_turbo(checkpoint: Checkpoint) -> bool:
    by_name = re.match(r"(?i)sd[-_ ]?xl[-_ ]?turbo(?!(?-i:[a-z]))", checkpoint.name) or re.search(
        r" stable diffusion xl (?:\d+ )*turbo ", _words(checkpoint)
    )
    return bool(by_name) or _has_turbo_configuration(checkpoint)


def _has_turbo_configuration(checkpoint: Checkpoint) -> bool:
    """Both Turbo folders: 512 px, epsilon and trailing timesteps. Other models have one or two of those."""
    scheduler = checkpoint.configs.get("scheduler", {})
    trailing = scheduler.get("timestep_spacing") == "trailing" and scheduler.get("prediction_type") == "epsilon"
    return trailing and checkpoint.configs.get("unet", {}).get("sample_size") == 512 // DOWNSCALE


def _few_step(architecture: Architecture, checkpoint: Checkpoint) -> Settings:
    """The family's settings, or those of a distilled model. Most can be recognised only by their names."""
    family, words = architecture.family, _words(checkpoint)
    usual = Settings("eps", False, family.size, family.latent_scale)
    named = _STEPS.search(checkpoint.name)

    def few_step(why: str, steps: int, cfg_scale: float, sampler: str, scheduler: str) -> Settings:
        return _with_reason(
            usual, "few_step", why, steps=steps, cfg_scale=cfg_scale, sampler=sampler, scheduler=scheduler
        )

    if record := _record(checkpoint):
        recorded = (record[key] for key in ("steps", "cfg_scale", "sampler", "scheduler"))
        return few_step(_RECORDED, *recorded) if record["steps"] else usual
    steps = int(named[1]) if named else 4
    if architecture.unet.guidance:
        return few_step("LCM, by its guidance embedding", steps, 8, "lcm", "lcm")
    if checkpoint.configs.get("scheduler", {}).get("_class_name") == "LCMScheduler":
        return few_step("LCM, by its scheduler", steps, 1, "lcm", "lcm")
    if family is SD2 and _is_sd_turbo(checkpoint):
        return few_step("SD-Turbo", steps, 1, "euler_a", "simple")
    if family is SDXL and _is_sdxl_turbo(checkpoint):
        turbo = few_step("SDXL-Turbo", steps, 1, "euler_a", "simple")
        return _with_reason(turbo, "size", "SDXL-Turbo", size=512)
    if family is SDXL and " lightning " in words:
        lightning = few_step("SDXL-Lightning, by its name", steps, 1, "euler", "simple")
        return replace(lightning, prediction="x0") if steps == 1 else lightning
    if family is SDXL and " turbo " in words:
        return few_step("a Turbo merge, by its name", steps if named else 6, 2, "euler_a", "simple")
    return few_step("an LCM merge, by its name", steps, 1, "lcm", "lcm") if " lcm " in words else usual
