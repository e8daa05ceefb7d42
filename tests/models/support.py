"""Running graphs, and writing small model files with the formats' own libraries."""

import json
from functools import cache

import gguf
import numpy as np
from safetensors.numpy import save_file

from sdcli.kernels.backend import Stage
from sdcli.kernels.devices import open_cpu
from sdcli.models.export import single_file_tensors
from tests.references.cases import small_model


def run(graph, **inputs):
    backend = open_cpu()
    program = backend.load(backend.plan({"only": Stage(graph)})).programs["only"]
    outputs = program(**{name: backend.upload(values) for name, values in inputs.items()})
    return {name: backend.download(array) for name, array in outputs.items()}


@cache
def _single_file_arrays(name):
    return {tensor.name: tensor.values().astype(np.float16) for tensor in single_file_tensors(small_model(name), "F16")}


def single_file_arrays(name="tiny-sd"):
    return dict(_single_file_arrays(name))


def diffusers_arrays(network, name="tiny-sd"):
    weights = small_model(name).weights.named
    prefix = "text_model." if network.startswith("text") else ""
    return {
        prefix + key.partition(".")[2]: weight.values().astype(np.float16)
        for key, weight in weights.items()
        if key.startswith(f"{network}.")
    }


def save(path, arrays, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: np.array(array, order="C") for name, array in arrays.items()}, path, metadata)
    return str(path)


def assert_same_weights(got, want):
    assert got.weights.named.keys() == want.weights.named.keys()
    for name, weight in want.weights.named.items():
        assert np.array_equal(got.weights.named[name].values().reshape(weight.shape), weight.values()), name


def save_folder(folder, name="tiny-sd", variant="", configs=None):
    """A diffusers folder. `configs` maps a file's name to its JSON."""
    parts = {"unet": "unet/diffusion_pytorch_model", "vae": "vae/diffusion_pytorch_model", "text": "text_encoder/model"}
    parts |= {"text2": "text_encoder_2/model"} if name == "sdxl" else {}
    index = {stem.partition("/")[0]: ["library", "Class"] for stem in parts.values()}
    for network, stem in parts.items():
        save(folder / f"{stem}{variant}.safetensors", diffusers_arrays(network, name))
    usual = {"model_index.json": index, "scheduler/scheduler_config.json": {}} | {f"{p}/config.json": {} for p in index}
    for file, config in (usual | (configs or {})).items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(config))
    return str(folder)


def save_gguf(path, tensors, true_shapes=None):
    """`tensors` maps a name to an array, or to an array and the type to quantize it to. Bytes are blocks already."""
    writer = gguf.GGUFWriter(path, "sd1")
    writer.add_array("general.tags", ["some", "words"])
    for name, shape in (true_shapes or {}).items():
        writer.add_array(f"comfy.gguf.orig_shape.{name}", list(shape))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            array, kind = tensor[0], gguf.GGMLQuantizationType[tensor[1]]
            blocks = array if array.dtype == np.uint8 else gguf.quantize(array.astype(np.float32), kind)
            writer.add_tensor(name, blocks, raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def rounded(array, format):
    kind = gguf.GGMLQuantizationType[format]
    return gguf.dequantize(gguf.quantize(array.astype(np.float32), kind), kind)
