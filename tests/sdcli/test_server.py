"""webui's and OpenAI's APIs, with the bodies that front ends send."""

import base64
import json
import signal
import sys
from contextlib import ExitStack, closing

import pytest
from PIL import Image

import sdcli
from sdcli.request import SETTINGS
from tests.models.support import save, single_file_arrays
from tests.sdcli.references import control_cases
from tests.sdcli.serving import ENDLESS, KEY, SMALL, answer_of, decoded, encoded, running, scene, square
from tests.sdcli.support import files, same_pixels, save_lora

OURS = {"prompt": "a fox", "width": 64, "height": 64, "steps": 2, "cfg_scale": 1, "seed": 1, "sampler": "euler"}
FOX = SMALL | {"prompt": "a fox"}
FRONT_ENDS = {
    "SillyTavern": FOX | {
        "url": "http://localhost", "auth": "their-password", "clip_skip": 1, "scheduler": "automatic",
        "negative_prompt": "", "restore_faces": False, "enable_hr": False, "hr_upscaler": "Latent", "hr_scale": 1,
        "hr_additional_modules": [], "denoising_strength": 0, "hr_second_pass_steps": 0, "save_images": True,
        "send_images": True, "do_not_save_grid": False, "override_settings_restore_afterwards": True,
        "override_settings": {"CLIP_stop_at_last_layers": 1, "sd_vae": "None", "forge_additional_modules": ["None"]},
    },
    "SillyTavern, as for stable-diffusion.cpp": FOX | {"model": "demo", "sampler_name": "euler", "clip_skip": -1},
    "Open WebUI": {"prompt": "a fox", "batch_size": 1, "width": 64, "height": 64, "steps": 2, "seed": 1, "cfg_scale": 1},
    "LibreChat": FOX | {"negative_prompt": "", "sampler_name": None},
    "Photoshop": FOX | {
        "seed": "1", "steps": 2.7, "sampler_name": None, "sampler_index": "Euler", "uniqueDocumentId": "x", "mode": "a",
        "alwayson_scripts": {"controlnet": {"args": [{"enabled": False, "weight": ""}]}, "ADetailer": {"args": [False]}},
    },
}  # fmt: skip


def drawn(engine, **settings):
    return engine.generate(sdcli.Request(**OURS | settings)).pictures[0].image


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_front_ends_get_the_pixels_of_the_command(server, demo, name):
    answer = server.post("txt2img", FRONT_ENDS[name])
    assert same_pixels(*answer.images, drawn(demo)) and "their-password" not in answer.text
    assert (answer.info["width"], answer.info["seed"]) == (64, 1)
    assert answer.info["infotexts"] == [answer.images[0].text["parameters"]]
    assert server.post("png-info", {"image": answer.json["images"][0]}).json["parameters"]["Seed"] == "1"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"sampler_name": "DPM++ 2M Karras", "tiling": 1}, {"sampler": "dpm++2m", "scheduler": "karras", "circular": True}),
        ({"cfg_rescale": 0.5, "cfg_scale": 3}, {"cfg_rescale": 0.5, "cfg_scale": 3}),
        ({"override_settings": {"randn_source": "CPU"}}, {"rng": "cpu"}),
        ({"seed": None, "infotext": "an owl\nSteps: 9, Sampler: Heun, Seed: 5"}, {"seed": 5}),
        (
            {"enable_hr": True, "hr_scale": 1.5, "hr_upscaler": "Lanczos", "denoising_strength": 0.5, "hr_prompt": ""},
            {"hires": True, "hires_scale": 1.5, "hires_upscaler": "lanczos", "hires_denoising_strength": 0.5},
        ),
        (
            {"init_images": [f"data:image/png;base64,{encoded(scene())}"], "mask": encoded(square())},
            {"init_img": scene(), "mask": square(), "mask_blur": 4, "masked_content": "fill"}
            | {"only_masked": True, "mask_padding": 0},
        ),
        (
            {"init_images": [encoded(scene())], "mask": encoded(square("RGBA", "black")), "inpainting_mask_invert": 1}
            | {"inpaint_full_res": False, "inpainting_fill": 1, "mask_blur": 0, "denoising_strength": 1},
            {"init_img": scene(), "mask": square(), "mask_mode": "black", "strength": 1},
        ),
        (
            {"alwayson_scripts": {"ControlNet": {"args": [{"enabled": True, "model": "demo", "module": "canny",
                "image": encoded(square()), "weight": 0.8, "control_mode": 2}]}}},
            {"control_net": "demo", "control_image": square(), "canny": True, "control_strength": 0.8,
                "control_mode": "control"},
        ),
    ],
)  # fmt: skip
def test_fields_become_settings(server, demo, theirs, ours):
    route = "img2img" if "init_images" in theirs else "txt2img"
    assert same_pixels(*server.post(route, FOX | theirs).images, drawn(demo, **ours))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"restore_faces": True}, "`restore_faces`"),
        ({"styles": ["mine"], "s_churn": 0.5}, "`styles`, `s_churn`"),
        ({"enable_hr": True, "hr_negative_prompt": "owl"}, "`hr_negative_prompt`"),
        ({"alwayson_scripts": {"ADetailer": {"args": [True]}}}, "only controlnet"),
        ({"override_settings": {"sgm_noise_multiplier": True}}, "no option `sgm_noise_multiplier`"),
        ({"override_settings": {"sd_model_checkpoint": "emojy"}}, "Did you mean emoji?"),
        ({"infotext": 'a\nSteps: 1, Seed: 1, ControlNet 0: "Module: canny, Model: demo"'}, "needs its picture"),
        ({"infotext": "a\nSteps: 1, Seed: 1, Hires upscale: 2, Hires upscaler: gone"}, "no upscaler 'gone'"),
        ({"control_image": encoded(square())}, "needs its network"),
        ({"sampler_name": "PLMS"}, "no sampler"),
        ({"steps": "many"}, "steps: Input should be a valid integer"),
        ({"n_iter": 13, "batch_size": 5}, "limit of 64"),
        ({"width": 4096, "height": 4096, "enable_hr": True}, "limit of 4096x4096"),
        ({"width": 4096, "height": 4096, "n_iter": 9}, "pixels in all"),
        ({"prompt": "<lora:nothing>"}, "no LoRA 'nothing' under models"),
        ({"model": "broken"}, "broken.safetensors is a saved web page"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(server, webui_folder, fields, message):
    answer = server.post("txt2img", FOX | fields)
    assert answer.status == 422 and message in answer.json["detail"] and webui_folder.name not in answer.text


def test_lists_and_switching_models(server, demo, webui_folder):
    titles = [each["title"] for each in server.get("sd-models").json]
    assert titles == ["demo", "emoji.safetensors", "sub/coarse.gguf"]
    before = server.get("options").json
    assert server.post("options", {"sd_model_checkpoint": "broken"}).status == 422
    assert server.post("options", before | {"sd_model_checkpoint": "sub/coarse.gguf [0123456789]"}).json is None
    try:
        assert server.get("options").json["sd_model_checkpoint"] == titles[2]
        coarse = sdcli.load("coarse", models_dir=webui_folder, device="cpu")
        prompt = {"prompt": "mystyle <lora:ink:0.5>"}
        assert same_pixels(*server.post("txt2img", FOX | prompt).images, drawn(coarse, **prompt))
        once = {"override_settings": {"sd_model_checkpoint": "demo"}}
        assert same_pixels(*server.post("txt2img", FOX | once).images, drawn(demo))
        assert server.get("options").json["sd_model_checkpoint"] == titles[2]
    finally:
        assert server.post("options", before).status == 200
    for route in "sd-models", "sd-vae", "loras", "embeddings", "upscalers", "options", "/v1/models", "/openapi.json":
        assert (answer := server.get(route)).status == 200 and webui_folder.name not in answer.text


def test_enlarging(server, webui_folder):
    expected = sdcli.load_upscaler("double", models_dir=webui_folder, device="cpu").upscale(scene()).image
    answer = server.post("extra-single-image", {"image": encoded(scene()), "upscaler_1": "double"})
    assert same_pixels(decoded(answer.json["image"]), expected)
    box = {"upscaler_1": "Lanczos", "resize_mode": 1, "upscaling_resize_w": 100, "upscaling_resize_h": 70}
    answer = server.post("extra-batch-images", box | {"imageList": [{"data": encoded(scene()), "name": "a"}]})
    assert [decoded(each).size for each in answer.json["images"]] == [(100, 70)]


def test_openai(server, demo):
    body = {key: value for key, value in OURS.items() if key not in ("width", "height")} | {"size": "64x64"}
    data = server.post("/v1/images/generations", body | {"model": "dall-e-2", "n": 2, "style": None}).json["data"]
    assert same_pixels(decoded(data[1]["b64_json"]), drawn(demo, seed=2))
    for field in "stream", "canny":
        refused = server.post("/v1/images/generations", body | {field: True})
        assert refused.status == 400 and field in refused.json["error"]["message"]


def test_a_client_names_only_what_is_in_the_library(server, webui_folder, tmp_path):
    save_lora(outside := tmp_path / "outside.safetensors")
    save_lora(beside := server.folder / "beside.safetensors")
    scene().save(picture := tmp_path / "private.png")
    inside = webui_folder / "models/Stable-diffusion/emoji.safetensors"
    names = [outside, "beside", beside.name, inside, "../venv/lib/stray", "stray", "seeded:sd1", f"{server.url}/docs"]
    for name in map(str, names):
        for setting in (each for each in SETTINGS.values() if each.names == "model"):
            answer = server.post("/sdcli/v1/draw", {"settings": {setting.name: name}})
            assert "only what is in the server's library" in answer.json["detail"]
        for key in "model", "vae", "diffusion_model":
            assert "only what is in the server's library" in server.post("/sdcli/v1/model", {key: name}).text
        for prompt in f"<lora:{name}>", f"embedding:{name}":
            assert server.post("txt2img", FOX | {"prompt": prompt}).status == 422
    for setting in (each for each in SETTINGS.values() if each.names == "picture"):
        answer = server.post("/sdcli/v1/draw", {"settings": {setting.name: str(picture)}})
        assert answer.status == 422 and setting.name in answer.text
    for key in "output", "name", "preview", "wildcards_dir", "lora_model_dir", "models_dir":
        assert server.post("/sdcli/v1/draw", {"settings": {key: "."}}).status == 422
        assert server.post("/sdcli/v1/model", {key: "."}).status == 422
    server.post("txt2img", FOX | {"save_images": True, "output": "a.png", "preview": "b.png", "name": "c"})
    beside.unlink()
    assert not files(server.folder)


def basic(text):
    return f"Basic {base64.b64encode(text.encode()).decode()}"


def test_every_route_needs_the_key(server):
    paths = server.get("/openapi.json").json["paths"]
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    for method, path in [*routes, ("GET", "/docs"), ("GET", "/openapi.json"), ("GET", "/nothing")]:
        answer = answer_of(server.start(method, path, Authorization=None))
        assert answer.status == 401 and answer.headers["WWW-Authenticate"].startswith("Basic")
    offers = {
        "Basic": 401,
        "Basic !": 401,
        "Bearer no": 401,
        basic("owner:"): 401,
        basic(KEY): 200,
        basic(f"a:{KEY}"): 200,
    }
    assert {each: server.get("progress", Authorization=each).status for each in offers} == offers


def test_foreign_hosts_origins_and_large_bodies_are_refused(server):
    for headers, status in [
        ({"Host": "foreign.example"}, 403),
        ({"Host": "localhost.foreign.example:80"}, 403),
        ({"Origin": "http://foreign.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": server.url}, 200),
        ({"Host": f"localhost:{server.port}"}, 200),
    ]:
        answer = server.get("progress", **headers)
        assert answer.status == status and not any("access-control" in name.lower() for name in answer.headers)
    assert server.post("txt2img", json.dumps(FOX), Content_Type="text/plain").status == 422
    assert server.post("txt2img", "", Content_Length=str(2**26 + 1)).status == 413
    assert server.post("txt2img", (b" " * 2**20 for _ in range(65))).status == 413
    assert server.post("txt2img", "[" * 100_000).status in (400, 422)
    huge = encoded(Image.new("1", (9000, 9000)))
    assert "more pixels than the limit" in server.post("img2img", FOX | {"init_images": [huge]}).text


def test_the_log_holds_no_prompt_or_credential(server):
    server.post("txt2img", FOX | {"prompt": "<lora:private-words>", "auth": "private-password"})
    server.post("txt2img", FOX | {"prompt": ["private-words"]})
    server.post("txt2img?private-words", FOX | {"prompt": "__private-words__", "restore_faces": True})
    server.get("/private-words", Authorization="Bearer private-key")
    log = server.log.read_text()
    assert "restore_faces" in log and "private" not in log and KEY not in log and "bug" not in log


def test_units_get_an_encoder_and_a_union_type(tmp_path):
    for name in "plus", "vision", "union":
        save(tmp_path / f"models/{name}.safetensors", control_cases.arrays(name))
    paths = {name: save(tmp_path / f"models/{name}.safetensors", single_file_arrays(name)) for name in ("sd1", "sdxl")}
    paths |= {name: tmp_path / f"models/{name}.safetensors" for name in ("plus", "vision", "union")}
    adapted = {"ip_adapter": paths["plus"], "clip_vision": paths["vision"], "ip_adapter_image": scene()}
    typed = {"control_net": paths["union"], "control_type": "depth", "control_image": scene()}
    with running(tmp_path, "--models-dir", tmp_path / "models") as server:
        assert server.get("/controlnet/model_list").json == {"model_list": ["union", "plus"]}
        for model, unit, fields, ours in [
            ("sd1", {"model": "plus", "module": "ip-adapter_clip_sd15"}, {}, adapted),
            ("sdxl", {"model": "union", "union_control_type": "Depth"}, {}, typed),
            ("sdxl", {"model": "union"}, {"control_type": "depth"}, typed),
        ]:
            scripts = {"controlnet": {"args": [unit | {"enabled": True, "image": encoded(scene())}]}}
            answer = server.post("txt2img", FOX | fields | {"model": model, "alwayson_scripts": scripts})
            assert same_pixels(*answer.images, drawn(sdcli.load(paths[model], device="cpu"), **ours))


def test_an_interrupted_request_mixes_no_preview_with_finished_pictures(server):
    connection = server.start("POST", "txt2img", FOX | {"n_iter": 64})
    server.wait_for(lambda progress: progress["state"]["job_no"])
    server.post("interrupt")
    answer = answer_of(connection)
    assert answer.info["interrupted"]
    assert [image.text["parameters"] for image in answer.images] == answer.info["infotexts"]


def test_progress_skip_and_interrupt(server):
    with server.busy() as connection:
        progress = server.wait_for(lambda progress: progress["current_image"])
        assert 0 < progress["progress"] < 1 and progress["state"]["job_count"] == 64
        assert decoded(progress["current_image"]).size == (8, 8)
        server.post("skip")
        server.wait_for(lambda progress: progress["state"]["job_no"] == 1 and progress["state"]["sampling_step"])
        assert server.post("interrupt", Content_Type=None).json == {}
        answer = answer_of(connection)
    assert answer.info["interrupted"] and [image.size for image in answer.images] == [(64, 64)]
    idle = server.get("progress").json
    assert (idle["progress"], idle["state"]["job_count"]) == (0, 0)


def test_waiting_requests_keep_their_own_results(server, demo):
    """They share the card, with one that fails and one whose client has gone among them."""
    prompts = ["a fox", "<lora:nothing>", "an owl __mine__", "a cat"]
    with server.busy():
        gone = server.start("POST", "txt2img", ENDLESS)
        waiting = [server.start("POST", "txt2img", FOX | {"prompt": each, "seed": i}) for i, each in enumerate(prompts)]
        server.wait_for(lambda progress: progress["waiting"] == 5)
        gone.close()
        server.wait_for(lambda progress: progress["waiting"] == 4)
    answers = [*map(answer_of, waiting)]
    assert [each.status for each in answers] == [200, 422, 200, 200]
    for seed in 0, 2, 3:
        assert same_pixels(*answers[seed].images, drawn(demo, prompt=prompts[seed], seed=seed))
        assert len(answers[seed].info["notices"]) == (seed == 2)


def test_a_full_queue_refuses_at_once(server):
    with server.busy(), ExitStack() as stack:
        for _ in range(64):
            stack.enter_context(closing(server.start("POST", "txt2img", FOX)))
        server.wait_for(lambda progress: progress["waiting"] == 64)
        answer = server.post("txt2img", FOX)
        assert answer.status == 429 and answer.headers["Retry-After"]
    server.wait_for(lambda progress: not progress["progress"] and not progress["waiting"])


@pytest.mark.skipif(sys.platform == "win32", reason="there is no SIGTERM")
def test_sigterm_answers_every_client_and_ends(tmp_path):
    pytest.importorskip("fastapi")
    with running(tmp_path, "-m", "demo") as server, server.busy() as connection:
        waiting = server.start("POST", "txt2img", FOX)
        server.wait_for(lambda progress: progress["waiting"])
        server.process.send_signal(signal.SIGTERM)
        assert (answer_of(connection).status, answer_of(waiting).status, server.process.wait(60)) == (503, 503, 0)
        assert "Traceback" not in server.log.read_text()


def test_other_addresses_need_a_key_and_a_taken_port_is_reported(cli, server):
    assert "--api-key" in cli("serve", "-m", "demo", "--host", "0.0.0.0", "--port", 0).err
    assert "Cannot listen on 127.0.0.1" in cli("serve", "-m", "demo", "--port", server.port).err
