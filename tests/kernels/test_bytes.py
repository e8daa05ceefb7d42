import numpy as np
import pytest

from sdcli.kernels.cuda.runtime.executor import CudaBackend
from sdcli.pipeline.job import Runner
from sdcli.pipeline.report import Report
from tests.kernels.support import normal, upload


def as_bytes(backend, values, black=-1):
    with backend.start_bytes(upload(backend, values), black) as levels:
        return None if levels is None else levels.copy()


@pytest.mark.parametrize("black", [-1, 0])
def test_every_fp16_value_goes_to_the_nearest_byte(backend, black):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = np.resize(values[np.isfinite(values)], (1, 139, 153, 3)).astype(np.float32)
    gain = np.float32(255 / (1 - black))
    want = (values[0] * gain + np.float32(0.5 - black * gain)).clip(0, 255).astype(np.uint8)
    assert np.abs(want - ((values[0].astype(float) - black) * gain).clip(0, 255)).max() < 0.5001
    got = as_bytes(backend, values, black)
    assert np.array_equal(got[..., :3], want) and (got[..., 3] == 255).all()


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
def test_one_value_that_is_not_finite_spoils_its_picture_and_no_later_one(backend, fault):
    values = normal(0, (1, 19, 17, 3))
    spoiled = values.copy()
    spoiled[0, -1, -1, -1] = fault
    assert as_bytes(backend, spoiled) is None and as_bytes(backend, values) is not None


def test_pictures_under_way_keep_apart_and_are_cropped(backend):
    runner, pictures = Runner(backend, {}, None, Report(), print), [normal(seed, (1, 9, 7, 3)) for seed in range(3)]
    started = [runner.start_image("decode", upload(backend, values), (2, 1, 7, 9)) for values in pictures]
    for finish, values in zip(started, pictures, strict=True):
        assert np.array_equal(finish(), as_bytes(backend, values)[1:, 2:, :3])


def test_a_host_that_pins_nothing_gets_the_same(emulator):
    device, values = emulator("sm_75"), normal(0, (1, 9, 7, 3))
    device.pinnable_bytes = 0
    backend = CudaBackend(device)
    assert np.array_equal(as_bytes(backend, values), as_bytes(CudaBackend(emulator("sm_75")), values))
    assert np.array_equal(backend.start_download(upload(backend, values))(), values)
