"""The real `webuiapi` and `openai` packages, and schemathesis. They come with the `clients` extra, which CI has."""

import io
import os
import subprocess
import sys
from importlib import import_module

import pytest

from tests.sdcli.serving import KEY, decoded, running, scene, square
from tests.sdcli.support import same_pixels

SMALL = {"prompt": "a fox", "width": 64, "height": 64, "steps": 2, "seed": 1}
COMMAND = ["-m", "demo", "-p", "a fox", "-W", 64, "-H", 64, "--steps", 2, "-s", 1, "-o", "expected.png", "--overwrite"]


def package(name):
    return import_module(name) if os.environ.get("CI") else pytest.importorskip(name)


def expected(cli, command, *options):
    assert (ran := cli(command, *COMMAND, *options)).status == 0, ran.err
    return "expected.png"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def api(server):
    user, password = KEY.split(":")
    return package("webuiapi").WebUIApi("127.0.0.1", server.port, username=user, password=password)


def test_webuiapi_draws(api, cli):
    result = api.txt2img(**SMALL)
    assert same_pixels(result.image, expected(cli, "txt2img", "--sampler", "euler_a")) and result.info["seed"] == 1
    hires = api.txt2img(**SMALL, enable_hr=True, hr_scale=1.5, denoising_strength=0.7).image
    assert same_pixels(hires, expected(cli, "txt2img", "--sampler", "euler_a", "--hires", "--hires-scale", 1.5))
    scene().save("in.png"), square().save("mask.png")
    options = ["--sampler", "euler_a", "-i", "in.png"]
    assert same_pixels(api.img2img(images=[scene()], **SMALL).image, expected(cli, "img2img", *options))
    options += [
        "--mask",
        "mask.png",
        "--mask-blur",
        4,
        "--masked-content",
        "fill",
        "--only-masked",
        "--mask-padding",
        0,
    ]
    repainted = api.img2img(images=[scene()], mask_image=square(), **SMALL).image
    assert same_pixels(repainted, expected(cli, "img2img", *options))
    assert api.png_info(result.image).info == result.info["infotexts"][0]


def test_webuiapi_controls_and_enlarges(api, cli):
    webuiapi = package("webuiapi")
    square().save("hint.png")
    options = ["--sampler", "euler_a", "--control-net", "demo", "--control-image", "hint.png"]
    for module, more in ("none", []), ("canny", ["--canny"]):  # a square's edges are the same at any threshold
        unit = webuiapi.ControlNetUnit(image=square(), model="demo", module=module)
        controlled = api.txt2img(**SMALL, controlnet_units=[unit]).image
        assert same_pixels(controlled, expected(cli, "txt2img", *options, *more))
    assert api.has_controlnet and "canny" in api.controlnet_module_list() and api.controlnet_model_list() == []
    assert api.controlnet_detect([square()], module="canny").image.getbbox()
    assert api.extra_single_image(scene(), upscaler_1="double", upscaling_resize=3).image.size == (192, 192)
    assert len(api.extra_batch_images([scene(), scene()], upscaler_1="Lanczos").images) == 2


def test_webuiapi_lists_and_switches(api):
    assert api.util_get_model_names() == ["demo", "emoji.safetensors", "sub/coarse.gguf"]
    api.util_set_model("coarse")
    try:
        assert api.txt2img(**SMALL).info["sd_model_name"] == "coarse"
    finally:
        api.util_set_model("demo")
    api.util_wait_for_ready()
    assert api.util_get_current_model() == "demo" and "Euler a" in api.util_get_sampler_names()
    assert [each["name"] for each in api.get_loras()] == ["styles/ink"]
    for sampler in api.util_get_sampler_names():
        assert api.txt2img(**SMALL, sampler_name=sampler).info["sampler_name"] == sampler
    for scheduler in api.util_get_scheduler_names():
        assert api.txt2img(**SMALL, scheduler=scheduler).images


def test_openai(server, cli):
    openai = package("openai")
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY)
    asked = {"prompt": "a fox", "size": "64x64", "extra_body": {"steps": 2, "seed": 1}}
    assert [model.id for model in client.models.list()] == ["demo", "emoji", "sub/coarse"]
    assert same_pixels(decoded(client.images.generate(**asked).data[0].b64_json), expected(cli, "txt2img"))

    scene().save("in.png"), square("RGBA", (0, 0, 0, 0), "white").save("mask.png")
    options = ["-i", "in.png", "--mask", "mask.png", "--mask-mode", "transparent", "--strength", 1]
    with open("in.png", "rb") as picture, open("mask.png", "rb") as mask:
        edited = client.images.edit(image=picture, mask=mask, n=1, **asked).data[0]
        assert same_pixels(decoded(edited.b64_json), expected(cli, "img2img", *options))
        picture.seek(0)
        edited = client.images.edit(image=[io.BytesIO(picture.read())], **asked).data[0]
        assert same_pixels(decoded(edited.b64_json), expected(cli, "img2img", "-i", "in.png"))
    with pytest.raises(openai.BadRequestError, match="no model 'nothing'"):
        client.images.generate(model="nothing", **asked)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


HOOKS = """
import schemathesis
from tests.sdcli.serving import encoded, square

PICTURE = encoded(square())

@schemathesis.hook
def before_call(context, case, kwargs):
    '''Half of the pictures become real, and any request that is accepted is quick.'''
    body = case.body.get("settings", case.body) if isinstance(case.body, dict) else None
    if isinstance(body, dict) and len(str(body)) % 2 and "edits" not in case.path:
        body |= {key: PICTURE for key in {*body} & {"image", "picture", "init_img", "mask"}}
        body |= {key: [PICTURE] for key in {*body} & {"init_images", "controlnet_input_images"}}
    if isinstance(body, dict) and any(word in case.path for word in ("2img", "images/", "draw")):
        body |= {"width": 64, "height": 64, "steps": 1}
        for key in {*body} & {"enable_hr", "hires", "batch_size", "n_iter", "n", "batch_count"}:
            del body[key]
"""


def test_the_routes_keep_to_their_schema(webui_folder, tmp_path):
    package("schemathesis")
    (tmp_path / "hooks.py").write_text(HOOKS)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    with running(tmp_path, "-m", "demo", "--models-dir", webui_folder) as server:
        command = [
            *(sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"),
            *(f"{server.url}/openapi.json", "-H", f"Authorization: Bearer {KEY}", "--checks", checks),
            *("--phases", "fuzzing", "--max-examples", os.environ.get("SCHEMA_EXAMPLES", "15"), "--seed", "1"),
            *("--suppress-health-check", "all", "--generation-database", "none"),
        ]
        environment = os.environ | {"SCHEMATHESIS_HOOKS": "hooks"}
        ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert ran.returncode == 0, ran.stdout[-8000:] + ran.stderr + server.log.read_text()[-2000:]
        assert "bug" not in server.log.read_text()
