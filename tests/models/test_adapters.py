"""Each kind of LoRA against its definition in float64, each writer's names, and embeddings."""

import json
from pathlib import Path

import numpy as np
import pytest

from sdcli.models.adapters.embeddings import read_embedding
from sdcli.models.adapters.lora import Lora, with_loras
from sdcli.models.containers.reader import open_file
from sdcli.models.errors import ModelError
from sdcli.models.load import load_model
from tests.models.support import save, single_file_arrays
from tests.references import cases
from tests.references.cases import normal, small_model

MODEL = small_model("sdxl")
LINEAR = "unet.down_blocks.1.attentions.0.transformer_blocks.0.attn2.to_k.weight"  # 128 x 192
CONV = "unet.down_blocks.1.resnets.0.conv1.weight"  # 128 x 64 x 3 x 3
KOHYA = {
    LINEAR: "lora_unet_input_blocks_4_1_transformer_blocks_0_attn2_to_k",
    CONV: "lora_unet_input_blocks_4_0_in_layers_2",
}
STRENGTH = 0.7


def factors(**shapes):
    """Values that fp16 holds exactly."""
    drawn = (0.3 * normal(seed, *shape) for seed, shape in enumerate(shapes.values()))
    return {role: array.astype(np.float16).astype(np.float32) for role, array in zip(shapes, drawn, strict=True)}


def apply(folder, arrays, model=MODEL, metadata=None, strengths=(STRENGTH, STRENGTH)):
    path = Path(save(folder / f"{len(list(folder.iterdir()))}.safetensors", arrays, metadata))
    return with_loras(model, [Lora(open_file(path), *strengths)])


def kohya(name, tensors):
    return {f"{KOHYA[name]}.{role}{'.weight' * role.startswith('lora_')}": array for role, array in tensors.items()}


def assert_weight(model, name, expected):
    np.testing.assert_allclose(model.weights.named[name].values(), expected, rtol=0, atol=5e-6, equal_nan=False)


def base(name):
    return MODEL.weights.named[name].values().astype(np.float64)


def tucker(f, core, a, b):
    return np.einsum("ijkl,jr,ip->prkl", f[core], f[b], f[a])


# The layer, its factors, and the change when alpha is 2. Ranks are 4.
KINDS = {
    "lora": (LINEAR, factors(lora_up=(128, 4), lora_down=(4, 192)), lambda f: f["lora_up"] @ f["lora_down"] / 2),
    "locon": (
        CONV,
        factors(lora_up=(128, 4, 1, 1), lora_down=(4, 64, 3, 3)),
        lambda f: np.einsum("orxy,rihw->oihw", f["lora_up"], f["lora_down"]) / 2,
    ),
    "locon-core": (
        CONV,
        factors(lora_up=(128, 4, 1, 1), lora_mid=(4, 4, 3, 3), lora_down=(4, 64, 1, 1)),
        lambda f: np.einsum("oaxy,abhw,bixy->oihw", f["lora_up"], f["lora_mid"], f["lora_down"]) / 2,
    ),
    "loha": (
        CONV,
        factors(hada_w1_a=(128, 4), hada_w1_b=(4, 576), hada_w2_a=(128, 4), hada_w2_b=(4, 576)),
        lambda f: ((f["hada_w1_a"] @ f["hada_w1_b"]) * (f["hada_w2_a"] @ f["hada_w2_b"])).reshape(128, 64, 3, 3) / 2,
    ),
    "loha-cores": (
        CONV,
        factors(
            hada_t1=(4, 4, 3, 3), hada_w1_a=(4, 128), hada_w1_b=(4, 64),
            hada_t2=(4, 4, 3, 3), hada_w2_a=(4, 128), hada_w2_b=(4, 64),
        ),
        lambda f: tucker(f, "hada_t1", "hada_w1_a", "hada_w1_b") * tucker(f, "hada_t2", "hada_w2_a", "hada_w2_b") / 2,
    ),
    "lokr-whole-ignores-alpha": (
        CONV,
        factors(lokr_w1=(8, 4), lokr_w2=(16, 16, 3, 3)),
        lambda f: np.kron(f["lokr_w1"][..., None, None], f["lokr_w2"]),
    ),
    "lokr-split": (
        LINEAR,
        factors(lokr_w1_a=(8, 4), lokr_w1_b=(4, 12), lokr_w2_a=(16, 4), lokr_w2_b=(4, 16)),
        lambda f: np.kron(f["lokr_w1_a"] @ f["lokr_w1_b"], f["lokr_w2_a"] @ f["lokr_w2_b"]) / 2,
    ),
    "lokr-core": (
        CONV,
        factors(lokr_w1=(8, 4), lokr_t2=(4, 4, 3, 3), lokr_w2_a=(4, 16), lokr_w2_b=(4, 16)),
        lambda f: np.kron(f["lokr_w1"][..., None, None], tucker(f, "lokr_t2", "lokr_w2_a", "lokr_w2_b")) / 2,
    ),
    "difference": (CONV, factors(diff=(128, 64, 3, 3)), lambda f: f["diff"]),
}  # fmt: skip
ALPHA = {"alpha": np.float16(2)}
UP, DOWN = KINDS["lora"][1].values()


def change_of(kind):
    _, tensors, change = KINDS[kind]
    return change({role: array.astype(np.float64) for role, array in tensors.items()})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_kind(tmp_path, kind, dtype):
    name, tensors, _ = KINDS[kind]
    arrays = {role: array.astype(dtype) for role, array in tensors.items()}
    assert_weight(apply(tmp_path, kohya(name, arrays | ALPHA)), name, base(name) + STRENGTH * change_of(kind))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_factors_stay_views_of_the_file(tmp_path, dtype):
    model = apply(tmp_path, kohya(LINEAR, {"lora_up": UP.astype(dtype), "lora_down": DOWN.astype(dtype)}))
    (patch,) = model.weights.named[LINEAR].patches
    assert [(factor.dtype, factor.flags.writeable) for factor in (patch.up, patch.down)] == [(dtype, False)] * 2


@pytest.mark.parametrize("kind", ["lora", "locon", "loha", "lokr-split"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("strength", [1, 0.3, -0.5])
def test_dora(tmp_path, kind, axis, strength):
    name, tensors, _ = KINDS[kind]
    merged = base(name) + change_of(kind)
    lengths = np.sqrt((merged**2).sum(tuple(other for other in range(merged.ndim) if other != axis), keepdims=True))
    magnitudes = 1 + 0.2 * normal(9, *lengths.shape)
    magnitudes.flat[0] = 0
    model = apply(tmp_path, kohya(name, tensors | ALPHA | {"dora_scale": magnitudes}), strengths=(0, strength))
    assert_weight(model, name, base(name) + strength * (merged * magnitudes / lengths - base(name)))


DOTTED = LINEAR.removesuffix(".weight")
SPELLINGS = {
    "underscored-diffusers": "lora_" + DOTTED.replace(".", "_") + ".lora_{side}.weight",
    "lycoris": DOTTED.replace("unet", "lycoris").replace(".", "_") + ".lora_{side}.weight",
    "peft": DOTTED + ".lora_{letter}.weight",
    "peft-wrapped": DOTTED.replace("unet", "base_model.model") + ".lora_{letter}.default.weight",
    "diffusers": DOTTED + ".lora.{side}.weight",
    "comfyui": "diffusion_model.input_blocks.4.1.transformer_blocks.0.attn2.to_k.lora_{side}.weight",
    "bare-letters": DOTTED + ".lora_{letter}",
    "processor": DOTTED.removeprefix("unet.").replace("to_k", "processor.to_k_lora") + ".{side}.weight",
}


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=list(SPELLINGS))
def test_spelling(tmp_path, spelling):
    arrays = {spelling.format(side="up", letter="B"): UP, spelling.format(side="down", letter="A"): DOWN}
    assert_weight(apply(tmp_path, arrays), LINEAR, base(LINEAR) + STRENGTH * UP @ DOWN)


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({"unet.lora_alpha": 8, "text_encoder.lora_alpha": 1}, 2),
        ({"unet.lora_alpha": 8, "unet.alpha_pattern": {"attn2.to_k": 1}}, 0.25),
        ({"lora_alpha": 8, "alpha_pattern": {"^attn2.to_k": 1, "^" + DOTTED.removeprefix("unet."): 2}}, 0.5),
        ({"lora_alpha": 1, "use_rslora": True}, 0.5),
    ],
)
def test_peft_keeps_alpha_in_the_metadata(tmp_path, config, scale):
    arrays = {f"{DOTTED}.lora_B.weight": UP, f"{DOTTED}.lora_A.weight": DOWN}
    model = apply(tmp_path, arrays, metadata={"lora_adapter_metadata": json.dumps(config)})
    assert_weight(model, LINEAR, base(LINEAR) + STRENGTH * scale * UP @ DOWN)


@pytest.mark.parametrize(
    ("kind", "config", "scale"),
    [
        ("lora", {"r": 4, "lora_alpha": 8}, 2 / 0.5),
        ("loha", {"r": 4, "alpha": 8}, 2 / 0.5),
        ("lokr-whole-ignores-alpha", {"r": 4, "alpha": 8, "rank_pattern": {"conv1": 16}}, 0.5),
    ],
)
def test_peft_keeps_alpha_beside_the_file(tmp_path, kind, config, scale):
    name, tensors, _ = KINDS[kind]
    layer = name.replace("unet", "base_model.model").removesuffix("weight")
    path = Path(save(tmp_path / "adapter_model.safetensors", {layer + role: array for role, array in tensors.items()}))
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert_weight(with_loras(MODEL, [Lora(open_file(path))]), name, base(name) + scale * change_of(kind))
    another = path.rename(tmp_path / "another.safetensors")
    assert_weight(
        with_loras(MODEL, [Lora(open_file(another))]),
        name,
        base(name) + change_of(kind) * (1 if kind.startswith("lokr") else 2),
    )


def test_a_pattern_that_we_would_pass_over_is_refused(tmp_path):
    arrays = {f"{DOTTED}.lora_B.weight": UP, f"{DOTTED}.lora_A.weight": DOWN}
    config = {"lora_alpha": 4, "alpha_pattern": {r"attn\d.to_k": 32}}
    with pytest.raises(ModelError, match="picks layers by the pattern"):
        apply(tmp_path, arrays, metadata={"lora_adapter_metadata": json.dumps(config)})


@pytest.mark.parametrize("root", ["base_model.model.", "base_model.model.text_model."])
def test_peft_wraps_a_text_encoder_without_naming_it(tmp_path, root):
    layer, up, down = "encoder.layers.0.self_attn.q_proj", normal(0, 64, 2), normal(1, 2, 64)
    model = apply(tmp_path, {f"{root}{layer}.lora_B.weight": up, f"{root}{layer}.lora_A.weight": down})
    assert_weight(model, f"text.{layer}.weight", base(f"text.{layer}.weight") + STRENGTH * up @ down)


@pytest.mark.parametrize("ending", ["", ".weight", ".default.weight"])
def test_peft_s_dora(tmp_path, ending):
    arrays = {f"{DOTTED}.lora_B.weight": UP, f"{DOTTED}.lora_A.weight": DOWN}
    arrays[f"{DOTTED}.lora_magnitude_vector{ending}"] = np.full(128, 2, np.float16)
    merged = base(LINEAR) + UP @ DOWN
    expected = 2 * merged / np.linalg.norm(merged, axis=1, keepdims=True)
    assert_weight(apply(tmp_path, arrays, strengths=(1, 1)), LINEAR, expected)


def test_a_peft_factor_that_is_one_number_is_refused(tmp_path):
    arrays = {f"{DOTTED}.lora_B.weight": UP, f"{DOTTED}.lora_A.weight": np.float32(1)}
    with pytest.raises(ModelError, match="2 of its 2 tensors"):
        apply(tmp_path, arrays, metadata={"lora_adapter_metadata": '{"lora_alpha": 1}'})


def test_text_encoders_have_their_own_strength(tmp_path):
    first, second = "text.encoder.layers.0.self_attn.q_proj.weight", "text2.encoder.layers.2.mlp.fc2.bias"
    up, down, shift = normal(0, 64, 2), normal(1, 2, 64), normal(2, 128)
    layer = "text_encoder.text_model.encoder.layers.0.self_attn.to_q_lora"
    arrays = {f"{layer}.up.weight": up, f"{layer}.down.weight": down, **kohya(LINEAR, KINDS["lora"][1])}
    model = apply(tmp_path, arrays | {"lora_te2_text_model_encoder_layers_2_mlp_fc2.diff_b": shift}, strengths=(0.5, 0))
    assert_weight(model, first, base(first) + 0.5 * up @ down)
    assert_weight(model, second, base(second) + 0.5 * shift)
    assert model.weights.named[LINEAR] == MODEL.weights.named[LINEAR]


@pytest.mark.parametrize(("clip", "network", "width"), [("l", "text", 64), ("h", "text", 64), ("g", "text2", 128)])
def test_comfyui_s_names_for_text_encoders(tmp_path, clip, network, width):
    layer, up, down = "encoder.layers.0.self_attn.v_proj", normal(0, width, 2), normal(1, 2, width)
    key = f"text_encoders.clip_{clip}.transformer.text_model.{layer}"
    model = apply(tmp_path, {f"{key}.lora_up.weight": up, f"{key}.lora_down.weight": down, f"{key}.diff_b": down[0]})
    for kind, change in {"weight": up @ down, "bias": down[0]}.items():
        assert_weight(model, f"{network}.{layer}.{kind}", base(f"{network}.{layer}.{kind}") + STRENGTH * change)


@pytest.mark.parametrize("channels", [4, 9])
def test_a_plain_model_s_lora_leaves_an_inpainting_model_s_other_channels_alone(tmp_path, channels):
    arrays, first = single_file_arrays(), "model.diffusion_model.input_blocks.0.0.weight"
    arrays[first] = expected = normal(0, 64, 9, 3, 3).astype(np.float16)
    model = load_model(save(tmp_path / "inpaint.safetensors", arrays))
    f = factors(lora_up=(64, 4, 1, 1), lora_down=(4, channels, 3, 3))
    patched = apply(tmp_path, {f"lora_unet_conv_in.{role}.weight": array for role, array in f.items()}, model)
    expected = expected.astype(np.float64)
    expected[:, :channels] += STRENGTH * np.einsum("orxy,rihw->oihw", f["lora_up"], f["lora_down"])
    assert_weight(patched, "unet.conv_in.weight", expected)


def test_several_add_up_and_leave_the_rest_alone(tmp_path):
    paths = [save(tmp_path / kind, kohya(LINEAR, KINDS[kind][1] | ALPHA)) for kind in ("lora", "lokr-split")]
    model = with_loras(MODEL, [Lora(open_file(Path(paths[0])), 1, 0.5), Lora(open_file(Path(paths[1])), 1, -1)])
    assert_weight(model, LINEAR, base(LINEAR) + 0.5 * change_of("lora") - change_of("lokr-split"))
    assert model.weights.named[LINEAR].stored is MODEL.weights.named[LINEAR].stored
    assert [name for name, weight in MODEL.weights.named.items() if model.weights.named[name] is not weight] == [LINEAR]


def test_a_small_change_to_a_quantized_layer_is_not_rounded_away(tmp_path):
    demo, name = load_model("demo", weight_type="q4_0"), "text.encoder.layers.0.mlp.fc1.weight"
    arrays = {"lora_te_text_model_encoder_layers_0_mlp_fc1.diff": np.full((256, 64), 1e-4, np.float32)}
    model = apply(tmp_path, arrays, demo)
    assert model.weights.named[name].stored.format == "Q4_0"
    assert_weight(model, name, demo.weights.named[name].values() + STRENGTH * 1e-4)


def test_layers_that_the_family_never_runs_are_passed_over(tmp_path):
    arrays = kohya(LINEAR, KINDS["lora"][1]) | {"lora_te1_text_projection.lora_up.weight": UP}
    assert_weight(apply(tmp_path, arrays), LINEAR, base(LINEAR) + STRENGTH * UP @ DOWN)


GOOD = kohya(CONV, KINDS["locon"][1])
BAD_LORAS = {
    "unknown-layer": (GOOD | {"lora_unet_nowhere.alpha": np.float32(1)}, "1 of its 3 tensors match no layer"),
    "deeper-encoder": (GOOD | {"lora_te1_text_model_encoder_layers_3_mlp_fc1.diff": UP}, "1 of its 3 tensors"),
    "oft": (GOOD | {KOHYA[LINEAR] + ".oft_blocks": UP}, "is an OFT or BOFT adapter, which sdcli does not run"),
    "ia3": ({KOHYA[LINEAR] + ".weight": UP[0], KOHYA[LINEAR] + ".on_input": UP[0, 0]}, "is an IA3 adapter"),
    "glora": ({f"{KOHYA[LINEAR]}.{name}.weight": UP for name in ("a1", "a2", "b1", "b2")}, "is a GLoRA"),
    "flux": ({"lora_unet_double_blocks_0_img_attn_proj.lora_up.weight": UP}, "is a LoRA for Flux"),
    "other-family": (GOOD | kohya(LINEAR, {"lora_up": UP, "lora_down": DOWN[:, :64]}), "2 of its 4 tensors"),
    "transposed": (kohya(LINEAR, {"lora_up": DOWN.T, "lora_down": UP.T}), "2 of its 2 tensors"),
    "half-a-pair": (GOOD | kohya(LINEAR, {"lora_up": UP}), "1 of its 3 tensors"),
    "two-kinds-at-once": (kohya(LINEAR, KINDS["lora"][1] | KINDS["lokr-split"][1]), "6 of its 6 tensors"),
    "no-lora": ({"emb_params": UP}, "is not a LoRA"),
}


@pytest.mark.parametrize(("arrays", "message"), BAD_LORAS.values(), ids=list(BAD_LORAS))
def test_a_lora_that_does_not_fit_is_refused_with_the_count(tmp_path, arrays, message):
    with pytest.raises(ModelError, match=message):
        apply(tmp_path, arrays)


def test_the_trainer_s_word_counts_where_shapes_do_not_show_the_family(tmp_path):
    metadata = {"ss_base_model_version": "sd_v2_v"}
    with pytest.raises(ModelError, match=r"its 2 tensors were trained for SD 2.x"):
        apply(tmp_path, GOOD, metadata=metadata)
    model = apply(tmp_path, kohya(LINEAR, KINDS["lora"][1] | ALPHA), metadata=metadata)
    assert_weight(model, LINEAR, base(LINEAR) + STRENGTH * change_of("lora"))


VECTORS = normal(4, 2, 64)


@pytest.mark.parametrize("arrays", [None, {"emb_params": VECTORS}, {"<cat-toy>": VECTORS}, {"<one>": VECTORS[0]}])
def test_an_embedding_takes_token_slots(tmp_path, arrays):
    model = small_model("sd1")
    path = Path(save(tmp_path / "e", arrays)) if arrays else Path(cases.__file__).with_name("embedding.pt")
    tokens = read_embedding(open_file(path), model)
    count = 1 if arrays and "<one>" in arrays else 2
    expected = model.text_inputs([[320] * (count + 2)])["text"]
    positions = model.weights.named["text.embeddings.position_embedding.weight"].values()
    expected[0, 0, 2 : 2 + count] = VECTORS[:count] + positions[2 : 2 + count]
    np.testing.assert_array_equal(model.text_inputs([[320, *tokens, 320]])["text"], expected)


def test_an_sdxl_embedding_has_vectors_for_each_encoder(tmp_path):
    wide = normal(5, 2, 128)
    tokens = read_embedding(open_file(Path(save(tmp_path / "e", {"clip_g": wide, "clip_l": VECTORS}))), MODEL)
    np.testing.assert_array_equal([token["text"] for token in tokens], VECTORS)
    np.testing.assert_array_equal([token["text2"] for token in tokens], wide)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"emb_params": normal(0, 2, 768)}, "for SD 1.x, with vectors 768 wide; sdxl takes 64 and 128"),
        ({"clip_l": VECTORS, "clip_g": normal(0, 3, 128)}, "has 2 and 3 vectors"),
        ({"clip_l": normal(0, 76, 64), "clip_g": normal(0, 76, 128)}, "from 1 to 75"),
        (GOOD, "not a textual inversion embedding"),
    ],
)
def test_an_embedding_that_does_not_fit_is_refused(tmp_path, arrays, message):
    with pytest.raises(ModelError, match=message):
        read_embedding(open_file(Path(save(tmp_path / "e", arrays))), MODEL)
