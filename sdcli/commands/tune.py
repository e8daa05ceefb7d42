"""`sdcli tune`."""

from dataclasses import asdict, replace
from typing import Annotated

from typer import Option

from sdcli.commands.console import ProgressBar, notice, print_json, result, table
from sdcli.commands.options import Given, Json, offer, spread
from sdcli.errors import FileError
from sdcli.settings.load import DeviceSettings


@spread
def tune(
    device: Annotated[Given, offer(DeviceSettings, "device", "arch")],
    forget: Annotated[bool, Option("--forget", help="Go back to the built-in costs, and measure nothing.")] = False,
    json: Json = False,
) -> None:
    """Measure this card, and keep the result for the planner."""
    from sdcli.pipeline.device import open_gpu

    driver = open_gpu(DeviceSettings(**device), notice, "tune")
    from sdcli.bench import tuning
    from sdcli.kernels.cuda.tune.store import keep_costs
    from sdcli.kernels.cuda.tune.timing import Timer

    card, gains = replace(driver.card, tuned=None), list[tuning.Gain]()
    if not forget:
        with ProgressBar() as progress:
            card, gains = tuning.tune(card, Timer(driver), progress)
    try:
        keep_costs(card)
    except OSError as error:
        raise FileError(f"The cache cannot be written ({error}). Set SDCLI_CACHE to another folder.") from error

    if json:
        rows = [asdict(each) | {"gain": each.gain} for each in gains]
        kept = {"tuned": card.tuned is not None, "costs": card.costs._asdict()}
        print_json({"device": card.name, "arch": f"sm_{card.arch}", **kept, "rows": rows})
        return
    if gains:
        cells = [[x.network, f"{x.before_ms:.2f}", f"{x.after_ms:.2f}", f"{x.gain:+.1%}"] for x in gains]
        result(table(["convolutions and linear layers of", "ms before", "ms after", "speed"], cells) + "\n")
    costs = "these measurements. `sdcli tune --forget` undoes that" if card.tuned else "the built-in costs"
    result(f"Plans for {card.name} (sm_{card.arch}) {'now ' * (card.tuned != driver.card.tuned)}follow {costs}.")
