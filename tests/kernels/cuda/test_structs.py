from hypothesis import given, settings
from hypothesis import strategies as st

from sdcli.kernels.cuda.runtime.structs import divisor

LARGEST = 2**31 - 1


@settings(derandomize=True, max_examples=300)
@given(st.integers(1, LARGEST), st.integers(0, LARGEST))
def test_multiply_and_shift_divides_exactly(value, number):
    multiplier, shift, _ = divisor(value)
    assert multiplier < 2**32
    for n in (number, LARGEST, number // value * value, max(number // value * value - 1, 0)):
        assert ((n * multiplier >> 32) + n) % 2**32 >> shift == n // value
