import json
import os
from dataclasses import dataclass

import pytest
from hypothesis import settings

import sdcli
from sdcli.commands.app import main
from sdcli.kernels import devices
from sdcli.kernels.errors import DeviceError
from tests.sdcli import serving

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """Each test works in an empty folder, with a cache of its own."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("SDCLI_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, as on a machine with no GPU."""

    def no_gpu(*arguments):
        raise DeviceError("no GPU was found")

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([os.fspath(each) if isinstance(each, os.PathLike) else str(each) for each in arguments])
        return Finished(ended.value.code, *capsys.readouterr())

    monkeypatch.setattr(devices, "open_cuda", no_gpu)
    return run


@pytest.fixture(scope="session")
def demo():
    return sdcli.load("demo", device="cpu")


@pytest.fixture(scope="session")
def webui_folder(tmp_path_factory):
    return serving.make_library(tmp_path_factory.mktemp("library") / "my webui")


@pytest.fixture(scope="session")
def server(webui_folder, tmp_path_factory):
    pytest.importorskip("fastapi")
    with serving.running(tmp_path_factory.mktemp("server"), "-m", "demo", "--models-dir", webui_folder) as running:
        yield running
