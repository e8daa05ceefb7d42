"""One stage's plan, bound to addresses and captured for replay."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import numpy as np

from sdcli.kernels.backend import Array, Layer
from sdcli.kernels.cuda.plan.launch import Address, Block, Launch
from sdcli.kernels.cuda.plan.stage import StagePlan
from sdcli.kernels.cuda.runtime.gpu import Action
from sdcli.kernels.cuda.runtime.memory import DeviceMemory
from sdcli.kernels.cuda.runtime.structs import encode_all

RUNS_AHEAD = 3  # enough that the card never waits for Python, and few enough for a true progress bar
PROFILE_REPEATS = 10


class CudaProgram:
    def __init__(
        self, memory: DeviceMemory, plan: StagePlan, addresses: dict[Block, int], reload_weights: Action | None
    ) -> None:
        """`reload_weights` is for weights that lie in the arena, where other programs overwrite them."""
        self._memory, self._device, self._plan = memory, memory.device, plan
        self.generation, self.launches = memory.generation, len(plan.hoisted) + len(plan.launches)
        self._addresses, self._reload_weights = addresses, reload_weights
        self._step_invariant: dict[str, Array] = {}
        self._arguments = encode_all([*plan.hoisted, *plan.launches], addresses, self._device.encode_map)
        self._hoisted, self._main = (
            self._device.capture(partial(self._launch, launches)) if launches else lambda: None
            for launches in (plan.hoisted, plan.launches)
        )

    def _resolve(self, address: Address) -> int:
        return self._addresses[address.block] + address.offset

    def _launch(self, launches: Sequence[Launch], each: Callable[[Launch, Action], None] | None = None) -> None:
        device, addresses, arrivals = self._device, self._addresses, {}
        for launch in launches:
            for copy in launch.starts:
                arrivals[copy] = device.prefetch(addresses[copy.target], addresses[copy.source], copy.target.nbytes)
            for copy in launch.awaits:
                arrivals.pop(copy)()
            # An early start would let a product read weights that are still on their way.
            run = partial(device.launch, launch, self._arguments[launch], early=not self._plan.streamed)
            each(launch, run) if each else run()

    def _copy_inputs(self, inputs: dict[str, Array]) -> bool:
        """Says whether the hoisted launches must run again."""
        if self.generation != self._memory.generation:
            raise ValueError("this program's memory is gone: load its plan again")
        self._device.enter()
        if self._memory.arena_owner is not self:
            self._memory.arena_owner, self._step_invariant = None, {}
            if self._reload_weights:
                self._reload_weights()
            self._memory.arena_owner = self
        stale = any(self._step_invariant.get(name) is not inputs[name] for name in self._plan.step_invariant)
        for name, view in self._plan.inputs.items():
            array = inputs[name]
            if array.shape != view.shape:
                raise ValueError(f"{name} must have the shape {view.shape}, not {array.shape}")
            if stale or name not in self._plan.step_invariant:
                self._copy(self._resolve(view.data), array)
        self._step_invariant = {name: inputs[name] for name in self._plan.step_invariant}
        return stale

    def _copy(self, target: int, array: Array) -> None:
        if isinstance(array, np.ndarray):
            values = np.ascontiguousarray(array, np.float32)
            self._device.copy(target, values.ctypes.data, values.nbytes)
        else:
            self._device.copy(target, self._device.address_of(array), 4 * prod(array.shape))

    def __call__(self, **inputs: Array) -> dict[str, Array]:
        if self._copy_inputs(inputs):
            self._hoisted()
        self._main()
        outputs: dict[str, Array] = {}
        for name, view in self._plan.outputs.items():
            outputs[name] = array = self._device.empty(view.shape)
            self._device.copy(self._device.address_of(array), self._resolve(view.data), 4 * prod(view.shape))
        in_flight = self._memory.in_flight
        in_flight.append(self._device.record_event())
        if len(in_flight) > RUNS_AHEAD:
            in_flight.popleft()()
        return outputs

    def profile(self, **inputs: Array) -> list[tuple[Layer, float]]:
        """Each launch is repeated on its own, so whatever of its data fits stays in L2."""
        times = dict.fromkeys(map(id, self._plan.layers), 0.0)

        def measure(launch: Launch, run: Action) -> None:
            def repeat() -> None:
                for _ in range(PROFILE_REPEATS):
                    run()

            replay = self._device.capture(repeat)
            replay()
            times[id(launch.layer)] += sorted(self._device.milliseconds(replay) for _ in range(3))[1] / PROFILE_REPEATS

        self._step_invariant = {}
        self._copy_inputs(inputs)
        self._launch([*self._plan.hoisted, *self._plan.launches], measure)
        return [(layer, times[id(layer)]) for layer in self._plan.layers]
