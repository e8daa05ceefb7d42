"""What the commands say about cards, on a machine that has none."""

import pytest

from sdcli.kernels import devices
from sdcli.kernels.cuda.plan.card import TYPICAL_CARDS
from sdcli.kernels.errors import DeviceError


@pytest.mark.parametrize("command", ["tune", "check"])
def test_they_need_a_gpu(cli, monkeypatch, command):
    def no_gpu(*arguments):
        raise DeviceError("no GPU was found")

    monkeypatch.setattr(devices, "open_driver", no_gpu)
    on_cpu, without = cli(command, "--device", "cpu"), cli(command, "--json")
    assert on_cpu.status == 2 and "--device cpu" in on_cpu.err
    assert (without.status, without.json["error"]) == (1, f"sdcli {command} needs a GPU, but no GPU was found")


@pytest.mark.parametrize("command", ["txt2img -p a", "batch jobs.txt -o out", "plan", "bench vae", "tune", "check"])
def test_an_old_architecture_is_refused_alike(cli, tmp_path, command):
    (tmp_path / "work" / "jobs.txt").write_text("a fox")
    run = cli(*command.split(), "--arch", "sm_61")
    assert run.status == 2 and f"--arch takes one of {', '.join(TYPICAL_CARDS)}, not 'sm_61'." in run.err


@pytest.mark.parametrize("arch", ["sm_87", "sm_100", "sm_103", "sm_110", "sm_121"])
def test_plan_takes_the_rarer_architectures(cli, arch):
    assert cli("plan", "-m", "demo", "--arch", arch, "--json").json["device"] == TYPICAL_CARDS[arch].name
