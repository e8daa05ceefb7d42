"""Puts weights on the card: their stored bytes go up as they are, and are packed there."""

from collections.abc import Iterable, Mapping

from sdcli.kernels.backend import Progress
from sdcli.kernels.cuda.device import Device
from sdcli.kernels.cuda.structs import encode
from sdcli.kernels.planner.launch import Address, Buffer, Kernel
from sdcli.kernels.planner.recipes import Matrix, Recipe
from sdcli.kernels.weights import Bytes, Floats

EVERYWHERE = Buffer(0)  # offsets into it are addresses


def kernels_to_install(recipes: Iterable[Recipe]) -> set[Kernel]:
    nowhere = Address(EVERYWHERE)
    matrices = (recipe for recipe in recipes if isinstance(recipe, Matrix))
    return {launch.kernel for matrix in matrices for launch in matrix.installation(nowhere, nowhere)[1]}


def install(device: Device, addresses: Mapping[Recipe, int], staging: int, progress: Progress | None = None) -> None:
    def upload(address: int, array: Bytes | Floats) -> None:
        device.copy(address, array.ctypes.data, array.nbytes)

    total, done = sum(recipe.nbytes for recipe in addresses), 0
    for recipe, address in addresses.items():
        if isinstance(recipe, Matrix):
            upload(address, recipe.head())
            payloads, launches = recipe.installation(Address(EVERYWHERE, address), Address(EVERYWHERE, staging))
            for part, start in zip(recipe.parts, recipe.payload_offsets, strict=False):
                for offset, data in part.payload():
                    upload(payloads.offset + start + offset, data)
            for launch in launches:
                device.launch(launch, encode(launch, lambda at: at.offset, device.encode_map), early=False)
        else:
            upload(address, recipe.values())
        done += recipe.nbytes
        if progress:
            progress("loading", done, total)
    device.synchronize()  # products read their weights without waiting for the kernel before them
