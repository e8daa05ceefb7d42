import numpy as np
import pytest

from sdcli.bench import cases, kernels, networks
from sdcli.bench.inputs import random_inputs, random_weight
from sdcli.kernels.backend import Layer
from sdcli.kernels.devices import open_cpu
from sdcli.kernels.formats import BLOCKS, is_quantized
from sdcli.kernels.graph import Graph
from sdcli.models.load import load_model

TINY = ("-m", "demo", "-W", "64", "-H", "72", "--device", "cpu")


@pytest.fixture(autouse=True)
def one_sample(monkeypatch):
    monkeypatch.setattr(networks, "SAMPLES", 1)


def test_vae_has_a_row_for_each_method(cli):
    rows = cli("bench", "vae", *TINY, "--json").json["rows"]

    flop = load_model("demo").decoder_graph(72, 64).flop
    assert [row["conv_method"] for row in rows] == ["auto", "im2col", "direct", "implicit"]
    for row in rows:
        assert (row["width"], row["height"]) == (64, 72)
        assert row["ms"] * row["tflops"] * 1e9 == pytest.approx(flop)
    assert rows[1]["scratch_mib"] > rows[2]["scratch_mib"] > 0


def test_unet_counts_both_halves_and_profiles_the_forced_method(cli):
    (row,) = cli("bench", "unet", *TINY, "--conv-method", "direct", "--profile", "--json").json["rows"]

    half = load_model("demo").unet_graph(72, 64, 77, guided=False).flop
    assert row["ms"] * row["tflops"] * 1e9 == pytest.approx(2 * half)
    assert {layer["method"] for layer in row["layers"]} & set(cases.METHODS) == {"direct"}
    assert all(layer["ms"] > 0 and layer["floor_ms"] > 0 for layer in row["layers"])


def test_tables(cli):
    network = cli("bench", "vae", *TINY, "--conv-method", "im2col", "--profile").out
    single = cli("bench", "kernels", "--only", "timestep_embedding", "--device", "cpu").out

    assert all(words in network for words in ("decoder.conv_out", "unfold", "floor", "scratch MiB", "64x72"))
    assert single.count("timestep_embedding") == 2


def test_the_winner_is_marked_and_the_others_are_relative_to_it(cli, monkeypatch):
    samples = iter(2 * [[0.0101, 0.0103], [0.029, 0.030, 0.031], [0.0099, 0.0100, 0.0103], [0.015]])
    monkeypatch.setattr(networks, "samples_after_warm_up", lambda seconds_per_call: next(samples))

    text, figures = cli("bench", "vae", *TINY).out, cli("bench", "vae", *TINY, "--json").json

    auto, im2col, direct, implicit = (line.split() for line in text.splitlines()[3:7])
    assert direct[:4] == ["direct", "10.00", "±2.0%", "1.00x"] and direct[-1] == "fastest"
    assert im2col[1:4] == ["30.00", "±3.3%", "3.00x"] and auto[-1] == "tie" and "run" in implicit
    assert text.count("tie\n") == 1 and "im2col    copies all patches" in text and max(map(len, text.split("\n"))) <= 80
    assert figures["winner"] == "direct"
    assert [row["relative"] for row in figures["rows"]] == pytest.approx([1.02, 3, 1, 1.5])


def test_a_profile_starts_with_the_costliest(cli):
    text = cli("bench", "vae", *TINY, "--conv-method", "direct", "--profile").out

    by_method, _, by_layer = text.split("costliest first\n\n")[1].split("\n\n")
    sums = [float(line.split()[3]) for line in by_method.splitlines()[1:-1]]
    each = [float(line.split()[2]) for line in by_layer.splitlines()[1::2]]
    assert sums == sorted(sums, reverse=True) and each == sorted(each, reverse=True) and len(each) > len(sums) > 2


def test_an_unknown_kernel_is_wrong_usage(cli):
    run = cli("bench", "kernels", "--only", "fft")

    assert run.status == 2
    assert "'fft'" in run.err and "attention" in run.err


def test_kernel_rows_carry_one_rate_each(cli, monkeypatch):
    monkeypatch.setattr(cases, "LINEAR", [(8, 16, 32)])
    monkeypatch.setattr(cases, "LAYER_NORM", [(1, 1, 4, 64)])

    run = cli("bench", "kernels", "--only", "linear", "--only", "layer_norm", "--device", "cpu", "--json")

    product, norm = run.json["rows"]
    assert product.keys() - norm.keys() == {"tflops"} and norm.keys() - product.keys() == {"gib_s"}
    assert product["tflops"] * product["us"] * 1e6 == pytest.approx(2 * 8 * 16 * 32)
    assert norm["gib_s"] * norm["us"] * 2**30 / 1e6 == pytest.approx(2 * 4 * 64 * 4)


def test_im2col_moves_the_bytes_that_ggml_counts():
    published = [10244, 40964, 655364, 102445, 409645, 23536, 100208, 1678448, 235365, 1002085]  # KiB, in fp32
    unread_kernels = [2 * shape.window**2 * shape.inputs for shape in cases.IM2COL]

    ours = [
        (4 * case.traffic + more) // 1024 for case, more in zip(cases.KERNELS["im2col"](), unread_kernels, strict=True)
    ]

    assert ours == published


def test_conv2d_does_the_work_that_ggml_counts():
    published = [137422, 133.69, 135.78, 0.643, 20.90, 2.785, 22.28, 115.40, 923.24, 1848.9]  # MFLOP
    results = [shape.tensor() for shape in cases.CONV_2D]

    ours = [(Graph({"y": y}).flop - np.prod(y.shape)) / 1e6 for y in results]  # it leaves out each sum's first addition

    assert ours == pytest.approx(published, rel=1e-3)


@pytest.mark.parametrize("kernel", cases.KERNELS)
def test_cases_have_names_of_their_own(kernel):
    names = [case.name for case in cases.KERNELS[kernel]()]

    assert len(set(names)) == len(names) > 0


@pytest.mark.parametrize("format", ["F16", *filter(is_quantized, BLOCKS)])
def test_random_weights_are_of_a_sane_size(format):
    values = random_weight(16, 512, format=format).values()

    assert 0.001 < abs(values).max() < 1


def test_every_key_is_attended_to():
    inputs = random_inputs(open_cpu(), load_model("demo").unet_graph(64, 64, 154))

    assert inputs["key_counts"].ravel().tolist() == [154, 154]


@pytest.mark.parametrize(("only", "milliseconds"), [(None, 14), ("unfold", 2)])
def test_a_kernel_s_time_leaves_out_conversions(only, milliseconds):
    class Program:
        def profile(self):
            times = {"convert": 1, "unfold": 2, "im2col": 4, "reduce": 8}
            return [(Layer("", "", method, "", 0, 0, 0, 0), ms) for method, ms in times.items()]

    assert kernels.milliseconds(cases.Case("", None, only=only), Program(), {}) == milliseconds


@pytest.mark.parametrize(("seconds", "queues"), [(0.005, [1, 1, 10, 10, 10]), (1.2, [1, 1, 1, 1]), (12, [1, 1])])
def test_quick_runs_are_queued_and_slow_ones_are_few(monkeypatch, seconds, queues):
    monkeypatch.setattr(networks, "SAMPLES", 3)
    asked = []

    def seconds_per_call(calls):
        asked.append(calls)
        return 100 if len(asked) == 1 else seconds

    assert set(networks.samples_after_warm_up(seconds_per_call)) == {seconds}
    assert asked == queues
