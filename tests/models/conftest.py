import pytest


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SDCLI_CACHE", str(tmp_path / "cache"))
