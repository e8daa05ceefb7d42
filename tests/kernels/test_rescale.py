import numpy as np
import pytest

from tests.kernels.support import assert_within, normal, upload


@pytest.mark.parametrize("cells", [(3, 5), (33, 41)])
def test_each_image_is_rescaled_by_its_own_deviation(backend, cells):
    values, like = (normal(seed, (3, *cells, 4)).astype(np.float32) for seed in (0, 1))
    values[1], values[2] = 100 + 3 * values[1], 2

    def rescaled(images):
        return backend.download(backend.rescale(upload(backend, values[images]), upload(backend, like[images]), 0.7))

    ratios = [*(like[image].std(dtype=float) / values[image].std(dtype=float) for image in (0, 1)), 1]
    want = np.array([(0.3 + 0.7 * ratio) * image.astype(float) for ratio, image in zip(ratios, values, strict=True)])
    got = rescaled(slice(None))
    assert_within(got, want, 2**-21 * abs(want))
    assert np.array_equal(got[1:2], rescaled(slice(1, 2)))
