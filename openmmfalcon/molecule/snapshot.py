"""A private copy of the user's System, with everything else that fixes its Boltzmann distribution."""

import copy
import hashlib
import math
import re
from typing import Any
from xml.etree import ElementTree

import numpy as np
import openmm
from openmm import app, unit

from openmmfalcon.energy.contexts import ENERGY_FREE_FORCES, Platform
from openmmfalcon.errors import FalconError

DEFAULT_TEMPERATURE = 300.0
MAX_TEMPERATURE = 10_000.0

# Attributes of the serialized System that cannot change an energy.
_COSMETIC_ATTRIBUTES = frozenset({"openmmVersion", "version", "forceGroup", "recipForceGroup"})
# A pickled callable may count its calls or cache its results, which is no change to the System. And torch never
# writes the same bytes twice for a TorchForce's module.
_CODE = re.compile(r' (function|encodedFileContents)="[^"]*"')


class Snapshot:
    """What a System, Context or Simulation held when the sampler was made.

    Attributes:
        system: A copy that belongs to the snapshot, with the Context's box.
        parameters: Every global parameter: the Context's values, or else the defaults.
        positions: (N, 3) float64 in nm, or None.
        topology: The given one, or the Simulation's, or None.
        temperature: In K: the given one, or the integrator's or thermostat's, or 300.
        platform: The Context's platform name and properties, or None.
        fingerprint: A hash of the energy function, or None if a force runs code that the System does not describe.
    """

    def __init__(
        self,
        source: Any,
        positions: Any = None,
        *,
        topology: app.Topology | None = None,
        temperature: Any = None,
        default_temperature: float = DEFAULT_TEMPERATURE,
    ) -> None:
        if isinstance(source, app.Simulation):
            topology = source.topology if topology is None else topology
            source = source.context
        if not isinstance(source, openmm.System | openmm.Context):
            raise FalconError(
                f"Expected an OpenMM System, Context or Simulation, not {type(source).__name__}. "
                "ForceField.createSystem and the file loaders make a System."
            )
        if topology is not None and not isinstance(topology, app.Topology):
            raise FalconError(
                f"The topology must be an openmm.app.Topology, not {type(topology).__name__}. "
                "An mdtraj topology converts with .to_openmm()."
            )
        context = source if isinstance(source, openmm.Context) else None
        self._context = context
        self._user_system = source if context is None else context.getSystem()
        self._xml = _serialize(self._user_system)
        root = ElementTree.fromstring(self._xml)

        self.system: openmm.System = copy.deepcopy(self._user_system)
        if context is not None:
            self.system.setDefaultPeriodicBoxVectors(*_box(context))
        self.topology: app.Topology | None = topology
        self.parameters: dict[str, float] = _default_parameters(root) | _parameters(context)
        self.platform: Platform | None = None if context is None else _platform(context)
        self.fingerprint: str | None = _fingerprint(root, self.parameters)
        if positions is None and context is not None:
            positions = _context_positions(context)
        self.positions: np.ndarray | None = (
            None if positions is None else _checked_positions(positions, self.system.getNumParticles())
        )
        # An integrator's 0 K is no obstacle to computing energies, so only a given temperature is checked here.
        self.temperature: float = (
            bath_temperature(source, default_temperature) if temperature is None else kelvin(temperature)
        )

    @property
    def target_name(self) -> str | None:
        """Names the energy function and the temperature, unless there is no fingerprint."""
        return self.fingerprint and f"{self.fingerprint} at {self.temperature!r} K"

    def check_unchanged(self) -> None:
        """Raise if the System, or the Context's parameters or box, have changed since the snapshot."""
        if _serialize(self._user_system) != self._xml:
            raise FalconError("The System has changed since this object was made from it. Make a new one.")
        now = self.parameters | _parameters(self._context)
        changes = [f"{name} from {old:g} to {now[name]:g}" for name, old in self.parameters.items() if now[name] != old]
        if changes:
            raise FalconError(
                f"The Context's parameters have changed since this object was made from it ({', '.join(changes)}). "
                "Make a new one, or set them back."
            )
        resized = self._context is not None and _box(self._context) != self.system.getDefaultPeriodicBoxVectors()
        if resized and self.system.usesPeriodicBoundaryConditions():
            raise FalconError(
                "The Context's periodic box has changed since this object was made from it, as it does under a "
                "barostat. Make a new one for each box."
            )


def current_integrator(context: openmm.Context) -> openmm.Integrator:
    integrator = context.getIntegrator()
    if isinstance(integrator, openmm.CompoundIntegrator):
        return integrator.getIntegrator(integrator.getCurrentIntegrator())
    return integrator


def bath_temperature(source: openmm.System | openmm.Context, default: float) -> float:
    """In K: the integrator's, or else the thermostat's, or else `default`."""
    context = source if isinstance(source, openmm.Context) else None
    if context is not None:
        integrator = current_integrator(context)
        if hasattr(integrator, "getTemperature"):
            return _in_kelvin(integrator.getTemperature())
        if isinstance(integrator, openmm.CustomIntegrator):
            for index in range(integrator.getNumGlobalVariables()):
                if integrator.getGlobalVariableName(index) == "kT":
                    thermal_energy = integrator.getGlobalVariable(index) * unit.kilojoule_per_mole
                    return _in_kelvin(thermal_energy / unit.MOLAR_GAS_CONSTANT_R)
    for force in (source if context is None else context.getSystem()).getForces():
        if isinstance(force, openmm.AndersenThermostat):
            return _in_kelvin(_parameters(context).get(force.Temperature(), force.getDefaultTemperature()))
    return default


def kelvin(temperature: Any) -> float:
    """A temperature in K, from a Quantity or a bare number."""
    try:
        if isinstance(temperature, bool | str):
            raise TypeError
        value = _in_kelvin(temperature)
    except (TypeError, ValueError):
        raise FalconError(f"The temperature must be a number of kelvin or a Quantity, not {temperature!r}.") from None
    if not (math.isfinite(value) and 0 < value <= MAX_TEMPERATURE):
        raise FalconError(
            f"The temperature must be above 0 and at most {MAX_TEMPERATURE:g} K, not {value:g} K. "
            "Pass one in kelvin, such as temperature=300."
        )
    return value


def nanometres(lengths: Any) -> np.ndarray:
    """A new float64 array in nm, from a Quantity, nested sequences of Quantities, or bare numbers."""

    def strip(item: Any) -> Any:
        if unit.is_quantity(item):
            return item.value_in_unit(unit.nanometer)
        return [strip(part) for part in item] if isinstance(item, list | tuple) else item

    try:
        return np.array(np.asarray(strip(lengths)), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise FalconError(
            f"Positions must be an array of numbers in nm or a Quantity with a unit of length ({error})."
        ) from None


def _in_kelvin(temperature: Any) -> float:
    return float(temperature.value_in_unit(unit.kelvin) if unit.is_quantity(temperature) else temperature)


def _checked_positions(positions: Any, n_particles: int) -> np.ndarray:
    array = nanometres(positions)
    if array.shape != (n_particles, 3):
        raise FalconError(
            f"The System has {n_particles} particles, so the positions must have shape ({n_particles}, 3), not "
            f"{array.shape}. Use the structure that the System was made from, with its hydrogens and extra particles."
        )
    return array


def _context_positions(context: openmm.Context) -> np.ndarray | None:
    positions = nanometres(context.getState(getPositions=True).getPositions(asNumpy=True))
    return positions if positions.any() else None  # All zero until setPositions is called.


def _box(context: openmm.Context) -> list[unit.Quantity]:
    return list(context.getState().getPeriodicBoxVectors())


def _serialize(system: openmm.System) -> str:
    try:
        return _CODE.sub("", openmm.XmlSerializer.serialize(system))
    except openmm.OpenMMException as error:
        raise FalconError(
            f"OpenMM cannot copy this System ({error}) A PythonForce needs a function that can be pickled: "
            "define it, or its class, at the top level of a module."
        ) from error


def _parameters(context: openmm.Context | None) -> dict[str, float]:
    return {} if context is None else dict(context.getParameters())


def _default_parameters(root: ElementTree.Element) -> dict[str, float]:
    """The XML reaches forces nested in other forces, and those of plugins that Python has no class for."""
    return {
        entry.attrib["name"]: float(entry.attrib["default"])
        for group in root.iter("GlobalParameters")
        for entry in group
    }


def _platform(context: openmm.Context) -> Platform:
    platform = context.getPlatform()
    return platform.getName(), {name: platform.getPropertyValue(context, name) for name in platform.getPropertyNames()}


def _fingerprint(root: ElementTree.Element, parameters: dict[str, float]) -> str | None:
    if any(node.get("type") in ("PythonForce", "TorchForce") for node in root.iter()):
        return None
    forces = [force for force in root.iterfind("Forces/*") if force.get("type") not in ENERGY_FREE_FORCES]
    parts = [_canonical(node) for node in root if node.tag in ("Particles", "Constraints")]
    parts += sorted(_canonical(force) for force in forces)
    parts += [f"{name}={parameters[name]!r}" for name in sorted(_default_parameters(root))]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _canonical(node: ElementTree.Element) -> str:
    """The node without labels and empty lists, which are what most releases of OpenMM add."""
    ignored = _COSMETIC_ATTRIBUTES | {"name"} if node.tag == "Force" else _COSMETIC_ATTRIBUTES
    attributes = sorted(item for item in node.attrib.items() if item[0] not in ignored and item[0] != "default")
    content = "".join(map(_canonical, node))
    return f"<{node.tag}{attributes}{content}>" if attributes or content else ""
