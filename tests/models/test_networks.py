"""Small networks of every family against diffusers' outputs in fp32."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from sdcli.kernels.graph import Attention, Conv, Graph, GroupNorm
from sdcli.kernels.weights import Weight
from sdcli.models.errors import ModelError
from sdcli.models.load import load_model
from sdcli.models.model import Conditioning
from tests.models.support import run
from tests.references import cases
from tests.references.cases import HEIGHT, WIDTH, small_model

REFERENCES = dict(np.load(Path(cases.__file__).with_name("networks.npz")))


def assert_matches(got, name, rows=slice(None)):
    np.testing.assert_allclose(got, REFERENCES[name][rows], rtol=0, atol=1e-4, equal_nan=False)


def run_unet(model, guided=True, **options):
    prompts = [Conditioning(*prompt) for prompt in cases.prompts(model.architecture)][: 1 + guided]
    inputs = model.step_invariant_inputs(prompts, HEIGHT, WIDTH, cases.GUIDANCE)
    inputs |= {"inpaint": cases.inpaint()} if model.inpaints else {}
    graph = model.unet_graph(HEIGHT, WIDTH, max(cases.TOKEN_COUNTS), guided=guided, **options)
    outputs = run(graph, latent=cases.latent(), timestep=np.full((1, 1, 1, 1), cases.TIMESTEP, np.float32), **inputs)
    return np.concatenate([outputs[name] for name in ("positive", "negative")[: 1 + guided]])


@pytest.mark.parametrize("name", cases.ARCHITECTURES)
def test_unet(name):
    assert_matches(run_unet(small_model(name)), f"{name} unet")


@pytest.mark.parametrize("name", ["sd1", "sdxl"])
def test_guidance_halves_in_turn_or_alone(name):
    model = small_model(name)
    assert_matches(run_unet(model, sequential_cfg=True), f"{name} unet")
    assert_matches(run_unet(model, guided=False), f"{name} unet", slice(1))


def test_circular_unet():
    assert_matches(run_unet(small_model("sd1"), circular=True), "circular unet")


def test_guidance_halves_share_the_work_before_the_first_cross_attention():
    graph = small_model("sd1").unet_graph(64, 64, 77)
    batches = [tensor.shape.batch for tensor in graph.tensors if isinstance(tensor.op, Attention)]
    assert batches[:3] == [1, 2, 2]


@pytest.mark.parametrize(
    ("family", "output", "clip_skip", "reference"),
    [
        ("sd1", "text", None, "sd1 text"),
        ("sd1", "text", 2, "sd1 text, skip 2"),
        ("sd2", "text", None, "sd2 text"),
        ("sd2", "text", 2, "sd2 text"),
        ("sdxl", "text", 1, "sdxl text"),
        ("sdxl", "text", 3, "sdxl text, skip 3"),
        ("sdxl", "text2", None, "sdxl text2"),
    ],
)
def test_text_encoder(family, output, clip_skip, reference):
    model = small_model(family)
    outputs = run(model.text_graph(2, clip_skip), **model.text_inputs([[7] * 75, cases.TOKENS]))
    assert_matches(outputs[output][1, 0, cases.TEXT_ROWS], reference)


def test_pooled_text_ignores_clip_skip():
    model = small_model("sdxl")
    outputs = run(model.text_graph(1, clip_skip=3), **model.text_inputs([cases.TOKENS]))
    assert_matches(outputs["pooled"][0, 0, 1 + len(cases.TOKENS)], "sdxl pooled")


def test_clip_skip_past_the_first_layer_is_refused():
    with pytest.raises(ModelError, match="clip skip 4 is past the 3 layers"):
        small_model("sd1").text_graph(1, clip_skip=4)


def test_vae():
    model = small_model("sd1")
    assert_matches(run(model.decoder_graph(HEIGHT, WIDTH), latent=cases.latent())["picture"], "decoded")
    moments = run(model.encoder_graph(HEIGHT, WIDTH), picture=cases.picture())["moments"]
    assert_matches(model.latent_from(moments), "mean latent")


def test_circular_vae_commutes_with_rolling():
    model = small_model("sd1")
    decoder, encoder = (build(HEIGHT, WIDTH, circular=True) for build in (model.decoder_graph, model.encoder_graph))
    rolled = run(decoder, latent=np.roll(cases.latent(), (2, 1), (1, 2)))["picture"]
    np.testing.assert_allclose(
        rolled, np.roll(run(decoder, latent=cases.latent())["picture"], (16, 8), (1, 2)), 0, 1e-4
    )
    rolled = run(encoder, picture=np.roll(cases.picture(), (16, 8), (1, 2)))["moments"]
    np.testing.assert_allclose(
        rolled, np.roll(run(encoder, picture=cases.picture())["moments"], (2, 1), (1, 2)), 0, 1e-4
    )


def test_vae_activations_as_large_as_sdxl_s_fit_fp16():
    model = small_model("sd1")
    name = "vae.decoder.mid_block.resnets.0.conv2.weight"
    loud = {**model.weights.named, name: model.weights.named[name].scaled(100_000)}
    graph = replace(model, weights=replace(model.weights, named=loud)).decoder_graph(HEIGHT, WIDTH)
    every = run(Graph({str(index): tensor for index, tensor in enumerate(graph.tensors[1:])}), latent=cases.latent())
    largest = max(np.abs(values).max() for values in every.values())
    assert largest < np.finfo(np.float16).max < 64 * largest


@pytest.mark.parametrize(
    ("source", "unet", "text"),
    [
        ("seeded:sd1", 859_520_964, 123_060_480),
        ("seeded:sd2", 865_910_724, 352_984_064),
        ("seeded:sdxl", 2_567_463_684, None),
    ],
)
def test_seeded_models_have_the_published_sizes(source, unet, text):
    weights = load_model(source).weights.named

    def parameters(prefix):
        return sum(np.prod(weight.shape) for name, weight in weights.items() if name.startswith(prefix))

    assert (parameters("unet."), parameters("vae.")) == (unet, 83_653_863)
    assert parameters("text." if text else "text2.") == (text or 694_659_840)


def test_graphs_share_their_weights_and_read_none():
    def unreadable():
        raise AssertionError("a tensor was read")

    model = small_model("sdxl")
    named = {name: Weight(replace(weight.stored, read=unreadable)) for name, weight in model.weights.named.items()}
    model = replace(model, weights=replace(model.weights, named=named))

    def weights(side):
        ops = [
            t.op for graph in (model.unet_graph(side, side, 77), model.decoder_graph(side, side)) for t in graph.tensors
        ]
        return {op.weight if isinstance(op, Conv) else op.scale for op in ops if isinstance(op, Conv | GroupNorm)}

    assert weights(64) == weights(136)
