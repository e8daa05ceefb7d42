"""What a run must know of its sampler, besides the mathematics."""

from typing import NamedTuple


class Traits(NamedTuple):
    scheduler: str | None  # its default. None if it has levels of its own, and takes no schedule
    calls: int = 1  # of the denoiser, in a step
    eta: float | None = None  # its default. None if it takes none
    is_sde: bool = False  # its noise may follow a Brownian tree
    is_third_order: bool = False  # it holds more estimates
    skips_last_level: bool = False  # as in webui
    needs_negative: bool = False
    cfg_scale: float = 7.0  # its default

    def eta_from(self, asked: float | None) -> float:
        return 0.0 if self.eta is None else self.eta if asked is None else asked


# A step of CFG++ multiplies guidance by 1 / (1 - next sigma / sigma), which is about 5 in a run of 20 steps.
_CFG_PP = Traits("discrete", needs_negative=True, cfg_scale=1.5)

TRAITS = {
    "euler": Traits("discrete"),
    "euler_a": Traits("discrete", eta=1),
    "heun": Traits("discrete", calls=2),
    "dpm2": Traits("karras", calls=2, skips_last_level=True),
    "dpm++2s_a": Traits("karras", calls=2, eta=1),
    "dpm++2m": Traits("karras"),
    "dpm++sde": Traits("karras", calls=2, eta=1, is_sde=True),
    "dpm++2m_sde": Traits("exponential", eta=1, is_sde=True),
    "dpm++3m_sde": Traits("exponential", eta=1, is_sde=True, is_third_order=True, skips_last_level=True),
    "ddim": Traits(None, eta=0),
    "unipc": Traits(None, is_third_order=True),
    "euler_cfg_pp": _CFG_PP,
    "euler_a_cfg_pp": _CFG_PP._replace(eta=1),
    "lcm": Traits("lcm"),
}
