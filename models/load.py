"""Loading a Model from a path or a hub id. Only headers are read."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from sdcli.kernels.backend import Backend
from sdcli.kernels.devices import open_cpu
from sdcli.kernels.weights import Weight
from sdcli.models.containers import quantize
from sdcli.models.errors import ModelError
from sdcli.models.families import SDXL
from sdcli.models.identify.architecture import Architecture, read_clip, read_unet, read_vae
from sdcli.models.identify.checkpoint import NETWORKS, Checkpoint, open_checkpoint
from sdcli.models.identify.detect import detect_settings
from sdcli.models.identify.kinds import require, require_config
from sdcli.models.model import Model
from sdcli.models.networks.clip import HEAD_SIZE
from sdcli.models.probe import probe_prediction
from sdcli.models.seeded import ARCHITECTURES, seeded_checkpoint
from sdcli.models.settings import Prediction, Settings
from sdcli.models.weights import Weights

DEFAULT_MODEL = "stable-diffusion-v1-5/stable-diffusion-v1-5"


def load_model(
    source: str,
    *,
    vae: str | None = None,
    diffusion_model: str | None = None,
    weight_type: str | None = None,
    prediction: Prediction | None = None,
    probe_on: Callable[[], Backend] = open_cpu,
) -> Model:
    """`vae` and `diffusion_model` replace those parts. `probe_on` is used only for an SD 2 file with no marker."""
    format = weight_type.upper() if weight_type else None
    replaced = {"unet": diffusion_model, "vae": vae}
    parts = {network: open_source(other, [network]) for network, other in replaced.items() if other}
    whole = open_source(source, [network for network in NETWORKS if network not in parts])
    return assemble(whole, parts, format=format, prediction=prediction, probe_on=probe_on)


def open_source(source: str, networks: Collection[str] = NETWORKS) -> Checkpoint:
    if source in ARCHITECTURES:
        return seeded_checkpoint(source, ARCHITECTURES[source])
    if source.startswith("seeded:"):
        raise ModelError(f"there is no {source}: choose from {', '.join(ARCHITECTURES)}")
    return open_checkpoint(source, networks)


def assemble(
    whole: Checkpoint,
    parts: dict[str, Checkpoint],
    *,
    format: str | None = None,
    prediction: Prediction | None = None,
    probe_on: Callable[[], Backend] = open_cpu,
) -> Model:
    """A model of `whole`, with the networks in `parts` taken from other checkpoints."""
    origins = dict.fromkeys(NETWORKS, whole) | parts
    architecture = _read_architecture(origins)
    family, unet = architecture.family, origins["unet"]

    used = ["unet", "vae", *(role.name for role in family.text)]
    tensors = [tensor for network in used for tensor in origins[network].part(network).values()]
    if format:
        tensors = [quantize.with_format(tensor, quantize.format_for(tensor, format)) for tensor in tensors]
    labels = {network: origin.label for network, origin in origins.items()}
    options = {"model": whole, "vae": parts.get("vae"), "diffusion_model": parts.get("unet")}
    model = Model(
        name=whole.name,
        architecture=architecture,
        weights=Weights({tensor.name: Weight(tensor) for tensor in tensors}, family, labels),
        settings=Settings("eps", False, family.size, family.latent_scale),
        files={option: checkpoint.files for option, checkpoint in options.items() if checkpoint},
        vae_name=parts["vae"].name if "vae" in parts else None,
    )
    sources = [whole] if unet is whole else [unet, whole]
    probe = partial(probe_prediction, model, unet.files, probe_on)
    return replace(model, settings=detect_settings(architecture, sources, origins["vae"], prediction, probe))


def _read_architecture(origins: dict[str, Checkpoint]) -> Architecture:
    unet, vae, text = origins["unet"], origins["vae"], origins["text"]
    require(unet, "unet")
    family, shape = read_unet(unet.part("unet"), unet.label)
    heads = [family.heads(channels) for channels in shape.channels]
    config = unet.configs.get("unet", {})
    key = "num_attention_heads" if config.get("num_attention_heads") else "attention_head_dim"  # both count heads
    require_config(unet, "unet", {key: heads if isinstance(config.get(key), list) or len(set(heads)) > 1 else heads[0]})

    require(text, "text")
    if unet is not text and ("text2" in text.networks) != (family is SDXL):
        raise ModelError(f"the UNet of {unet.label} is for {family.title}, and {text.label} is of another family")
    encoders = []
    for role in family.text:
        require(text, role.name)
        encoders.append(read_clip(text.part(role.name), role.name, text.label))
    if (width := sum(encoder.width for encoder in encoders)) != shape.context:
        raise ModelError(
            f"the UNet of {unet.label} takes text {shape.context} wide ({family.title}), and the text encoder of "
            f"{text.label} gives {width}: they are of different families"
        )
    for role, encoder in zip(family.text, encoders, strict=True):
        assumed = {"hidden_act": role.activation, "num_attention_heads": encoder.width // HEAD_SIZE}
        require_config(text, role.name, assumed)

    require(vae, "vae")
    return Architecture(family, shape, read_vae(vae.part("vae"), vae.label), tuple(encoders))
