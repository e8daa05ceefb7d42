import json
from itertools import islice, pairwise
from math import hypot

import numpy as np
import pytest

from sdcli.errors import RequestError
from sdcli.kernels.cpu.executor import CpuBackend
from sdcli.sampling import names, noise, samplers
from sdcli.sampling.brownian import brownian_draws
from sdcli.sampling.denoiser import Denoiser, Guide
from sdcli.sampling.schedules import ALIGNED_SD, NoiseLevels
from sdcli.sampling.traits import TRAITS
from tests.sdcli.references import cases

# From webui's Philox and from PyTorch: source, seed, draw, latent side, the first four values, the last.
NOISE = [
    ("cuda", 0, 0, 64, [-0.924663, -0.425344, -2.643846, 0.145184], -2.954316),
    ("cuda", 42, 0, 64, [0.194019, 2.161374, -0.172051, 0.849060], 0.082989),
    ("cuda", 42, 1, 64, [0.139137, -0.108217, -0.717422, 0.756649], 0.346708),
    ("cuda", 2**32 + 42, 0, 64, [-0.711410, 1.649442, 1.071416, -2.000209], -0.175319),
    ("cpu", 42, 0, 64, [1.926915, 1.487284, 0.900717, -2.105521], -0.293406),
    ("cpu", 2**32 + 42, 1, 64, [-1.304659, 1.450703, 0.244280, -0.279890], -0.265412),
    ("cpu", 42, 1, 65, [0.478730, -0.406496, -0.304444, -0.631634], 0.555465),
]
FOUR_STEPS = {
    "discrete": [14.6146, 2.9183, 0.9324, 0.0292],
    "karras": [14.6146, 3.1686, 0.4469, 0.0292],
    "exponential": [14.6146, 1.8400, 0.2317, 0.0292],
    "sgm_uniform": [14.6146, 4.0861, 1.6156, 0.6951],
    "simple": [14.6146, 4.0817, 1.6129, 0.6932],
    "lcm": [14.6146, 4.2606, 1.6129, 0.7194],
    "ays": [14.615, 2.697 ** (2 / 3) * 1.886 ** (1 / 3), 0.963 ** (1 / 3) * 0.652 ** (2 / 3), 0.029],
    "beta": [14.6146, 10.5976, 4.0462, 0.0292],
    "kl_optimal": [14.6146, 2.1427, 0.9616, 0.4198, 0.0292],
}


@pytest.mark.parametrize(("rng", "seed", "draw", "side", "first", "last"), NOISE)
def test_noise(rng, seed, draw, side, first, last):
    values = next(islice(noise.draws(rng, seed, side, side), draw, None))
    assert (values.shape, values.dtype) == ((1, side, side, 4), np.float32)
    np.testing.assert_allclose([*values[0, 0, :4, 0], values[0, -1, -1, 3]], [*first, last], atol=1e-5)


def test_philox_known_answer():
    words = noise.philox((np.zeros(1, np.uint64),) * 4, 0)
    assert [int(word[0]) for word in words] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("name", names.SCHEDULERS)
def test_schedule(name):
    np.testing.assert_allclose(NoiseLevels().schedule(name, 4), [*FOUR_STEPS[name], 0][:5], atol=6e-5)
    for steps in (1, 2, 50):
        sigmas = NoiseLevels().schedule(name, steps)
        assert len(sigmas) == steps + 1 and sigmas[0] > 14.6 and all(a > b for a, b in pairwise(sigmas))


def test_aligned_schedule_is_the_published_list_at_its_own_length():
    np.testing.assert_allclose(NoiseLevels().schedule("ays", 11), [*ALIGNED_SD, 0])


def test_zero_terminal_snr():
    levels = NoiseLevels(zero_snr=True)
    np.testing.assert_allclose(levels.schedule("simple", 4)[:3], [4518.76, 5.3987, 1.7681], rtol=3e-5)
    assert levels.timestep(2254.24) == pytest.approx(998, abs=1e-3)


@pytest.mark.parametrize(("steps", "strength", "run"), [(20, 0.5, 11), (20, 1, 20), (20, 0.01, 1), (1, 0.3, 1)])
@pytest.mark.parametrize("sampler", ["euler", "dpm2"])
def test_strength_takes_the_end_of_the_schedule(sampler, steps, strength, run):
    levels = NoiseLevels()
    whole, end = levels.for_run(sampler, "karras", steps), levels.for_run(sampler, "karras", steps, strength)
    assert (end.sigmas, end.extremes) == (whole.sigmas[-run - 1 :], (whole.sigmas[-2], whole.sigmas[0]))
    assert len(levels.for_second_pass(sampler, "karras", steps, strength).sigmas) == steps + 1


@pytest.mark.parametrize("scheduler", ["lcm", "simple"])
@pytest.mark.parametrize(("steps", "strength"), [(20, 0.05), (20, 0.2), (8, 0.1), (50, 0.3), (50, 0.02), (4, 0.7)])
def test_second_pass_starts_at_its_strength(scheduler, steps, strength):
    levels, spacing = NoiseLevels(), max(20, 1000 / int(steps / strength))
    start = levels.timestep(levels.for_second_pass("lcm", scheduler, steps, strength).sigmas[0])
    assert abs(start - 1000 * strength) <= spacing


def run(name, denoise, x, sigmas, draw=None, eta=None):
    def mix(*terms):
        assert len(terms) <= 6
        return sum(weight * array for weight, array in terms)

    process = samplers.Process(denoise, None, mix, draw, TRAITS[name].eta_from(eta))
    return list(samplers.sample(name, process, x, sigmas))


def toy_run(name, sigmas, eta=None):
    draws = cases.toy_draws()
    return run(name, cases.toy_denoiser, next(draws) * sigmas[0], sigmas, draws.__next__, eta)


@pytest.mark.parametrize(("name", "eta"), cases.TOYS)
def test_sampler_against_k_diffusion(name, eta):
    latents = toy_run(name, cases.SIGMAS, eta)
    assert len(latents) == len(cases.SIGMAS) - 1
    want = json.loads((cases.FOLDER / "samplers.json").read_text())[f"{name} {eta}"]
    np.testing.assert_allclose(latents[-1].ravel(), want, rtol=1e-10)


def test_third_order_sde_against_webui():
    latents = run("dpm++3m_sde", lambda x, sigma: x / (1 + sigma**2), 8, [8, 4, 2, 1, 0.5, 0], lambda: 1)
    assert latents[-1] == pytest.approx(1.8240, abs=5e-5)


@pytest.mark.parametrize(
    ("name", "timesteps", "want"),
    [("ddim", [801, 601, 401, 201], 1.8309), ("unipc", [999, 799.2, 599.4, 399.6, 199.8], 2.5595)],
)
def test_samplers_with_their_own_levels_against_webui(name, timesteps, want):
    levels, called = NoiseLevels(), []

    def denoise(x, sigma):  # of a UNet that gives half of its input
        called.append(levels.timestep(sigma))
        return x - sigma * x / hypot(sigma, 1) / 2

    schedule = levels.for_run(name, None, 5)
    assert run(name, denoise, schedule.of_noise, schedule.sigmas)[-1] * schedule.of_result == pytest.approx(
        want, abs=5e-5
    )
    assert called == pytest.approx(timesteps, abs=1e-3)


def test_ddim_noises_an_input_to_the_level_above_its_first():
    levels = NoiseLevels()
    schedule = levels.for_run("ddim", None, 20, 0.5)
    assert [round(levels.timestep(sigma)) for sigma in schedule.sigmas] == [*range(451, 0, -50)]
    assert levels.timestep(schedule.of_noise / schedule.of_input) == pytest.approx(501)
    assert hypot(schedule.of_noise, schedule.of_input) == pytest.approx(hypot(schedule.sigmas[0], 1))


@pytest.mark.parametrize("name", ["ddim", "unipc"])
@pytest.mark.parametrize("steps", [1, 2, 3, 30, 501, 1000])
@pytest.mark.parametrize("strength", [0.01, 0.5, 1])
def test_own_levels_always_fall_to_almost_no_noise(name, steps, strength):
    levels = NoiseLevels()
    runs = (levels.for_run(name, None, steps), levels.for_run(name, None, steps, strength))
    for sigmas, *_ in (*runs, levels.for_second_pass(name, None, steps, strength)):
        assert sigmas[1:] and 0 < sigmas[-1] < 0.042 and all(a > b for a, b in pairwise(sigmas))


def first_three(values):
    return values[0, 0, :3, 0]


def test_variation_against_webui():
    first, other = (next(noise.draws("cuda", seed, 64, 64)) for seed in (42, 7))
    values = noise.varied(first, other, 0.25)
    np.testing.assert_allclose(
        [*first_three(values), values.flat[-1]], [0.06526, 2.26717, -0.27479, 0.29298], atol=1e-5
    )
    assert values.dtype == np.float32 and np.array_equal(noise.varied(first, first, 0.25), first)


@pytest.mark.parametrize(
    ("rng", "want"),
    [
        ("cuda", [[-1.46779, 1.32776, -1.32161], [0.69235, -0.97645, -0.95217]]),
        ("cpu", [[-0.92736, -0.04550, 0.44844], [-0.90974, 0.16492, -0.37757]]),
    ],
)
def test_brownian_tree_against_webui(rng, want):
    draws = brownian_draws(rng, [42], (64, 64), (0.03125, 14.5), [14.5, 3, 0.5])
    np.testing.assert_allclose([*map(first_three, draws)], want, atol=1e-5)


def test_a_brownian_path_is_the_same_at_any_step_count():
    def rise(sigmas):
        draws = brownian_draws("cuda", [1, 2], (32, 32), (0.03, 14.6), sigmas)
        return sum(draw * np.sqrt(way) for draw, way in zip(draws, -np.diff(sigmas), strict=True))

    np.testing.assert_allclose(rise(np.geomspace(9, 0.03, 12)), rise([9, 0.03]), atol=1e-5)


@pytest.mark.parametrize("name", [name for name, traits in TRAITS.items() if traits.is_sde])
def test_sde_samplers_draw_once_between_noise_levels(name):
    sigmas, draws = [16, 4, 1, 0], []
    run(name, lambda x, sigma: x / 2, 8, sigmas, lambda: draws.append(1) or 1)
    levels = samplers.noise_levels(name, sigmas)
    assert levels == ([16, 8, 4, 2, 1] if name == "dpm++sde" else [16, 4, 1]) and len(draws) == len(levels) - 1


@pytest.mark.parametrize("name", names.SAMPLERS)
def test_pictures_that_share_a_latent_are_as_when_alone(name):
    def unet(latent, timestep):
        return {"positive": latent / (1 + latent**2), "negative": latent / 3}

    def sampled(seeds, subseeds):
        backend, cells = CpuBackend(), (8, 9)
        guides = [Guide(unet, {}, {"positive": 3, "negative": -2})]
        denoiser = Denoiser(backend, lambda call: guides, NoiseLevels(), "v", cfg_rescale=0.7)
        tree = brownian_draws("cuda", seeds, cells, (0.5, 4.5), np.linspace(4.5, 0.5, 7)).__next__
        x = noise.varied(*(next(noise.joint_draws("cuda", each, cells)) for each in (seeds, subseeds)), 0.3)
        process = samplers.Process(denoiser, denoiser.unguided, backend.weighted_sum, tree, TRAITS[name].eta_from(None))
        return [*samplers.sample(name, process, x, [4.5, 2.5, 1.5, 0.5, 0])][-1]

    together = sampled([1, 2], [1, 3])
    assert np.array_equal(together, np.concatenate([sampled([1], [1]), sampled([2], [3])]))


@pytest.mark.parametrize("name", names.SAMPLERS)
def test_one_step_is_one_estimate(name):
    [latent] = toy_run(name, [3.0, 0.0])
    np.testing.assert_allclose(latent, cases.toy_denoiser(3 * next(cases.toy_draws()), 3))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Euler a", ("euler_a", None)),
        ("euler_ancestral", ("euler_a", None)),
        ("dpm_2", ("dpm2", None)),
        ("dpmpp_2m_sde", ("dpm++2m_sde", None)),
        ("DPM++ 2M Karras", ("dpm++2m", "karras")),
        ("DPM++ 2M SDE Exponential", ("dpm++2m_sde", "exponential")),
    ],
)
def test_other_tools_names(typed, meant):
    assert names.sampler_named(typed) == meant


def test_near_miss_gets_a_suggestion():
    with pytest.raises(RequestError, match="Did you mean karras"):
        names.scheduler_named("karas")
