"""What samplers and schedules are called: by us and stable-diffusion.cpp, by webui, and by ComfyUI."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from sdcli.errors import RequestError, suggestion
from sdcli.sampling.traits import TRAITS


class Names(NamedTuple):
    label: str  # webui's, which metadata uses
    others: tuple[str, ...] = ()


SAMPLERS = {
    "euler": Names("Euler"),
    "euler_a": Names("Euler a", ("euler_ancestral",)),
    "heun": Names("Heun"),
    "dpm2": Names("DPM2"),
    "dpm++2s_a": Names("DPM++ 2S a", ("dpmpp_2s_ancestral",)),
    "dpm++2m": Names("DPM++ 2M"),
    "dpm++sde": Names("DPM++ SDE", ("dpmpp_sde_gpu",)),
    "dpm++2m_sde": Names("DPM++ 2M SDE", ("dpmpp_2m_sde_gpu",)),
    "dpm++3m_sde": Names("DPM++ 3M SDE", ("dpmpp_3m_sde_gpu",)),
    "ddim": Names("DDIM"),
    "unipc": Names("UniPC"),
    "euler_cfg_pp": Names("Euler CFG++"),
    "euler_a_cfg_pp": Names("Euler a CFG++", ("euler_ancestral_cfg_pp",)),
    "lcm": Names("LCM"),
}
SCHEDULERS = {
    "discrete": Names("Uniform", ("normal",)),
    "karras": Names("Karras"),
    "exponential": Names("Exponential"),
    "sgm_uniform": Names("SGM Uniform"),
    "simple": Names("Simple", ("trailing",)),
    "ays": Names("Align Your Steps"),
    "beta": Names("Beta"),
    "kl_optimal": Names("KL Optimal"),
    "lcm": Names("LCM"),
}


def usual_scheduler(sampler: str, *, zero_snr: bool) -> str | None:
    """At zero SNR the top sigma is 4,519. A schedule that is spaced from there is still pure noise halfway down."""
    scheduler = TRAITS[sampler].scheduler
    return "discrete" if zero_snr and scheduler in ("karras", "exponential") else scheduler


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower().replace("++", "pp"))


def _find(typed: str, known: Mapping[str, Names]) -> str | None:
    spellings = {_folded(other): name for name, names in known.items() for other in (name, names.label, *names.others)}
    return spellings.get(_folded(typed))


def _unknown(kind: str, typed: str, known: Mapping[str, Names]) -> RequestError:
    return RequestError(f"There is no {kind} {typed!r}.{suggestion(typed, known)} Choose from {', '.join(known)}.")


@lru_cache
def scheduler_named(typed: str) -> str:
    if name := _find(typed, SCHEDULERS):
        return name
    raise _unknown("scheduler", typed, SCHEDULERS)


@lru_cache
def sampler_named(typed: str) -> tuple[str, str | None]:
    """The sampler, and the schedule if its name follows, as in webui's older "DPM++ 2M Karras"."""
    if name := _find(typed, SAMPLERS):
        return name, None
    first, _, last = typed.strip().rpartition(" ")
    if (name := _find(first, SAMPLERS)) and (scheduler := _find(last, SCHEDULERS)):
        return name, scheduler
    raise _unknown("sampler", typed, SAMPLERS)
