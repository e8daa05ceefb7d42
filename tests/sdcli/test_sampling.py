import json
from itertools import islice, pairwise

import numpy as np
import pytest

from sdcli.errors import RequestError
from sdcli.sampling import names, noise, samplers
from sdcli.sampling.schedules import ALIGNED_SD, NoiseLevels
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
    np.testing.assert_allclose(NoiseLevels().schedule(name, 4), [*FOUR_STEPS[name], 0], atol=6e-5)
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
    assert levels.for_run(sampler, "karras", steps, strength) == levels.for_run(sampler, "karras", steps)[-run - 1 :]
    assert len(levels.for_second_pass(sampler, "karras", steps, strength)) == steps + 1


@pytest.mark.parametrize("scheduler", ["lcm", "simple"])
@pytest.mark.parametrize(("steps", "strength"), [(20, 0.05), (20, 0.2), (8, 0.1), (50, 0.3), (50, 0.02), (4, 0.7)])
def test_second_pass_starts_at_its_strength(scheduler, steps, strength):
    levels, spacing = NoiseLevels(), max(20, 1000 / int(steps / strength))
    start = levels.timestep(levels.for_second_pass("lcm", scheduler, steps, strength)[0])
    assert abs(start - 1000 * strength) <= spacing


def toy_run(name, sigmas):
    draws = cases.toy_draws()
    process = samplers.Process(cases.toy_denoiser, lambda *terms: sum(w * x for w, x in terms), draws.__next__)
    return list(samplers.BY_NAME[name](process, next(draws) * sigmas[0], sigmas))


@pytest.mark.parametrize("name", cases.SAMPLERS)
def test_sampler_against_k_diffusion(name):
    latents = toy_run(name, cases.SIGMAS)
    assert len(latents) == len(cases.SIGMAS) - 1
    want = json.loads((cases.FOLDER / "samplers.json").read_text())[name]
    np.testing.assert_allclose(latents[-1].ravel(), want, rtol=1e-10)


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
