import pytest

from sdcli.kernels.devices import open_cpu


def pytest_configure(config):
    config.addinivalue_line("markers", "large: a real-sized row, too slow for the emulator")


@pytest.fixture(scope="session", params=["cpu"])
def backend(request):
    return open_cpu()
