"""Energies and forces from OpenMM's own Contexts."""

import copy
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import numpy as np
import openmm
import torch

from openmmfalcon.energy import _native
from openmmfalcon.errors import FalconError

# Energies (B,) and, if they were asked for, forces (B, N, 3).
Arrays = tuple[np.ndarray, np.ndarray | None]
Platform = tuple[str, dict[str, str]]
REFERENCE: Platform = ("Reference", {})
CPU_PLATFORM: Platform = ("CPU", {"Threads": "1"})
_SECONDS_PER_CALL = 0.25  # Ctrl-C is heard between native calls
# These run the user's own code, which may not be safe on several threads. Plugins' forces appear as plain `Force`,
# and the last two can hold any other force.
FOREIGN_FORCES = ("PythonForce", "TorchForce", "Force", "CustomCVForce", "ATMForce")
# These act on velocities and add no energy.
ENERGY_FREE_FORCES = ("CMMotionRemover", "AndersenThermostat")


class ContextPool:
    """Scores some of a System's forces on one Context for each thread. Safe to call from several threads."""

    def __init__(
        self, system: openmm.System, forces: Collection[int], parameters: Mapping[str, float], platform: Platform | None
    ) -> None:
        """Without a platform, the first finite conformation decides between Reference and CPU by timing them."""
        self.platform = platform
        self.seconds = 0.0  # for one conformation, once one has been scored
        self._system = copy.deepcopy(system)
        for index in reversed(range(system.getNumForces())):
            if index not in forces:
                self._system.removeForce(index)
        self._parameters = parameters
        self._particles = system.getNumParticles()
        self._sites = [i for i in range(self._particles) if system.isVirtualSite(i)]
        foreign = any(type(force).__name__ in FOREIGN_FORCES for force in self._system.getForces())
        self._serial = foreign or is_gpu(platform)
        self._lock = threading.RLock()
        self._idle: list[openmm.Context] = []

    def evaluate(self, positions: np.ndarray, with_forces: bool, threads: int) -> Arrays:
        """Float64 energies and forces. Virtual sites are placed by OpenMM, and their forces end on their parents."""
        positions = positions.astype(np.float64)
        positions[:, self._sites] = 0.0
        energies = np.full(len(positions), np.nan)
        forces = np.full_like(positions, np.nan) if with_forces else None
        finite = np.isfinite(positions).all((1, 2))
        if finite.any():
            self._choose_platform(positions[finite.argmax(), None])
            with self._borrow(1 if self._serial else min(threads, len(positions))) as contexts:
                start, size = 0, len(contexts)
                while start < len(positions):
                    rows = slice(start, start + size)
                    began = time.perf_counter()
                    energies[rows], found = self._run(contexts, positions[rows], with_forces)
                    if forces is not None:
                        forces[rows] = found
                    start += size
                    size *= 4 if 4 * (time.perf_counter() - began) < _SECONDS_PER_CALL else 1
        if forces is not None:
            forces[:, self._sites] = 0.0
        return energies, forces

    def validate(self) -> None:
        """Raises `FalconError` with OpenMM's own complaint if the forces are malformed."""
        with self._borrow(1):
            pass

    def _calibrate(self, conformation: np.ndarray) -> None:
        """Sets `platform` and `seconds` from one (1, N, 3) conformation."""
        names = [openmm.Platform.getPlatform(i).getName() for i in range(openmm.Platform.getNumPlatforms())]
        candidates = [self.platform] if self.platform else [p for p in (REFERENCE, CPU_PLATFORM) if p[0] in names]
        timings, failures = [], []
        for platform in candidates:
            try:
                context = self._create(platform)
            except FalconError as failure:  # a plugin's force may exist on only one platform
                failures.append(failure)
                continue
            timings.append((min(self._time(context, conformation) for _ in range(3)), platform, context))
        if not timings:
            raise failures[0]
        self.seconds, self.platform, context = min(timings, key=lambda timing: timing[0])
        self._idle.append(context)

    def _choose_platform(self, conformation: np.ndarray) -> None:
        with self._lock:
            if self.platform != REFERENCE and not self.seconds:
                self._calibrate(conformation)

    def _time(self, context: openmm.Context, conformation: np.ndarray) -> float:
        began = time.perf_counter()
        self._run([context], conformation, False)
        return time.perf_counter() - began

    @contextmanager
    def _borrow(self, count: int) -> Iterator[list[openmm.Context]]:
        assert self.platform is not None
        with self._lock if self._serial else nullcontext():
            with self._lock:
                contexts = [self._idle.pop() if self._idle else self._create(self.platform) for _ in range(count)]
            yield contexts
            # Not reached after an error, which may leave a Context halfway through a step.
            with self._lock:
                self._idle += contexts

    def _create(self, platform: Platform) -> openmm.Context:
        return make_context(self._system, self._parameters, platform)

    def _run(self, contexts: list[openmm.Context], positions: np.ndarray, with_forces: bool) -> Arrays:
        addresses = [int(context.this) for context in contexts]
        try:
            with autograd():
                return _native.run_contexts(openmm._openmm.__file__, addresses, self._particles, positions, with_forces)
        except RuntimeError as error:
            raise FalconError(f"OpenMM failed to compute an energy: {error}") from error


def make_context(
    system: openmm.System, parameters: Mapping[str, float], platform: Platform = REFERENCE
) -> openmm.Context:
    """A Context for energies only, with those of the global parameters that it has."""
    name, properties = platform
    try:
        with autograd():
            context = openmm.Context(
                system, openmm.VerletIntegrator(0.001), openmm.Platform.getPlatformByName(name), properties
            )
    except openmm.OpenMMException as error:
        raise FalconError(f"OpenMM cannot make a Context for this System on its {name} platform: {error}") from error
    for parameter in parameters.keys() & set(context.getParameters()):
        context.setParameter(parameter, parameters[parameter])
    return context


@contextmanager
def autograd() -> Iterator[None]:
    """A machine-learned force loads its weights and differentiates on the caller's thread, where that may be off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def is_gpu(platform: Platform | None) -> bool:
    return platform is not None and platform[0] not in (REFERENCE[0], CPU_PLATFORM[0])


def checking_platform(platform: Platform | None) -> Platform:
    """What checks a GPU's kernels: a CUDA Context's own GPU in double precision, and otherwise Reference."""
    return ("CUDA", platform[1] | {"Precision": "double"}) if platform and platform[0] == "CUDA" else REFERENCE
