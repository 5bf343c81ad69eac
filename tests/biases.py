"""Random biases, and checks of their forces that hold for every implementation."""

import mdtraj
import numpy as np
import openmm
import pytest
from molecules import chain

from openmmfalcon import TorsionBias
from openmmfalcon.bias.solute import Solute
from openmmfalcon.energy.contexts import make_context
from openmmfalcon.molecule.potential import energy_of

BOX = np.array([[2.0, 0, 0], [0.6, 2.1, 0], [-0.8, 0.9, 2.3]])
BEADS = 7
# They overlap, and run both ways.
TORSIONS = [(0, 1, 2, 3), (4, 3, 2, 1), (3, 4, 5, 6)]


def landscape(angles):
    """An energy in kJ/mol that couples its angles, and treats no two alike."""
    return sum((3 + i) * np.cos(2 * each + i + 1) for i, each in enumerate(angles)) + 2 * np.sin(sum(angles))


def landscape_bias(dimension):
    nodes = np.linspace(-np.pi, np.pi, 48, endpoint=False)
    return TorsionBias(
        torsions=TORSIONS[:dimension],
        table=landscape(np.meshgrid(*[nodes] * dimension, indexing="ij")),
        barriers=[10.0] * dimension,
        temperature=300.0,
        lengths=np.full((dimension, 3), 0.2),
        solute=Solute([None] * BEADS, [(i, i + 1) for i in range(BEADS - 1)]),
    )


def random_chains(count, rng):
    steps = rng.normal(size=(count, BEADS, 3))
    return (0.2 * steps / np.linalg.norm(steps, axis=2, keepdims=True)).cumsum(1)


def exact_energies(chains, dimension):
    return landscape(mdtraj.compute_dihedrals(mdtraj.Trajectory(chains, None), TORSIONS[:dimension]).T)


def in_a_box(chains, rng):
    """The beads shuffled among other particles, each in a random cell. Also returns where they went."""
    atoms = rng.permutation(20)[:BEADS]
    frames = rng.uniform(0, 2, (len(chains), 20, 3))
    frames[:, atoms] = chains + rng.integers(-2, 3, chains.shape) @ BOX
    return frames, atoms


def check_force(implementation, dimension, periodic):
    """Against the function that was tabulated, and against finite differences, after a trip through XML."""
    rng = np.random.default_rng(dimension)
    # A flat zigzag has its torsions at exactly ±π, where the table ends.
    chains = np.concatenate([random_chains(4, rng), chain(BEADS)[2][None]])
    frames, atoms = in_a_box(chains, rng) if periodic else (chains, None)
    force = landscape_bias(dimension).force(atoms=atoms, periodic=periodic, implementation=implementation)
    system = openmm.System()
    system.setDefaultPeriodicBoxVectors(*BOX)
    for _ in frames[0]:
        system.addParticle(12)
    system.addForce(force)
    assert system.usesPeriodicBoundaryConditions() == periodic
    context = make_context(openmm.XmlSerializer.deserialize(openmm.XmlSerializer.serialize(system)), {})

    def energy(positions):
        context.setPositions(positions)
        return energy_of(context)

    energies = [energy(frame) for frame in frames]
    assert energies == pytest.approx(exact_energies(chains, dimension), abs=1e-3)
    assert energies == pytest.approx(force.bias.energies(frames, BOX if periodic else None)._value, abs=1e-6)
    for frame in frames:
        context.setPositions(frame)
        forces = context.getState(getForces=True).getForces(asNumpy=True)._value
        for step in 1e-6 * rng.normal(size=(3, *frame.shape)):
            assert (energy(frame - step) - energy(frame + step)) / 2 == pytest.approx((forces * step).sum(), abs=1e-8)
    return force
