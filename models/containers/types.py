"""The tensor types that sdcli can write. It reads all of `kernels.formats.BLOCKS`."""

WRITABLE = ("f32", "f16", "bf16", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0")
