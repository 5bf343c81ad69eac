"""Each kind of force's kernel on each device against the Reference platform, with no check or fallback in between."""

import numpy as np
import openmm
import pytest
import torch
from openmm.app.internal import customgbforces

from openmmfalcon.energy.cuda_kernels import CudaKernels
from openmmfalcon.energy.devices import CPU
from openmmfalcon.energy.kernels import Kernels
from openmmfalcon.energy.virtual_sites import VirtualSites

pytest_plugins = ["simulated_gpu"]
N = 12


def system_of(*forces, particles=N):
    system = openmm.System()
    for i in range(particles):
        system.addParticle(1.0 + i)
    for force in forces:
        system.addForce(force)
    return system


def context_of(system):
    return openmm.Context(system, openmm.VerletIntegrator(0.001), openmm.Platform.getPlatformByName("Reference"))


def reference(system, positions, parameters=None):
    """Energies and forces from a plain Python loop."""
    context = context_of(system)
    for name, value in (parameters or {}).items():
        context.setParameter(name, value)
    energies, forces = [], []
    for conformation in np.asarray(positions, dtype=float):
        context.setPositions(conformation)
        context.computeVirtualSites()
        state = context.getState(getEnergy=True, getForces=True)
        energies.append(state.getPotentialEnergy()._value)
        forces.append(state.getForces(asNumpy=True)._value)
    forces = np.array(forces)
    forces[:, [i for i in range(system.getNumParticles()) if system.isVirtualSite(i)]] = 0
    return np.array(energies), forces


def by_kernels(system, positions, with_forces, device=CPU, parameters=None):
    indices = list(range(system.getNumForces()))
    arguments = system, indices, parameters or {}
    kernels = Kernels(*arguments) if device == CPU else CudaKernels(*arguments, device)
    assert kernels.forces == indices
    energies, forces = kernels.evaluate(indices, torch.tensor(positions, device=device), with_forces, 1)
    assert energies.device == device
    return energies.cpu().numpy(), forces.cpu().numpy() if with_forces else None


def assert_kernels_match(system, positions, device=CPU, parameters=None):
    """To 10⁻⁴ kJ/mol and 10⁻³ kJ/(mol nm), plus 10⁻⁵ of the largest energy and 10⁻⁴ of the largest force."""
    energies, forces = reference(system, positions, parameters)
    for with_forces in (False, True):
        found = by_kernels(system, positions, with_forces, device, parameters)
        np.testing.assert_allclose(found[0], energies, rtol=0, atol=1e-4 + 1e-5 * np.abs(energies).max())
    np.testing.assert_allclose(found[1], forces, rtol=0, atol=1e-3 + 1e-4 * np.abs(forces).max())


def lattice(count=6, spacing=0.35, seed=0):
    """Conformations in which no two particles touch."""
    sites = np.indices((3, 2, 2)).reshape(3, N).T
    return spacing * (sites + np.random.default_rng(seed).uniform(-0.2, 0.2, (count, N, 3)))


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def tuples(rng, size, count=8):
    return [rng.permutation(N)[:size].tolist() for _ in range(count)]


def make_nonbonded(rng, method=openmm.NonbondedForce.NoCutoff):
    force = openmm.NonbondedForce()
    force.setNonbondedMethod(method)
    force.setCutoffDistance(0.6)
    for i in range(N):
        force.addParticle(rng.normal(0, 0.4), rng.uniform(0.1, 0.3), rng.uniform(0, 1) if i else 0)
    force.createExceptionsFromBonds([(i, i + 1) for i in range(8)], 0.8, 0.5)
    return force


def test_standard_bonded_forces(device, rng):
    bonds, angles = openmm.HarmonicBondForce(), openmm.HarmonicAngleForce()
    periodic, ryckaert = openmm.PeriodicTorsionForce(), openmm.RBTorsionForce()
    for atoms in tuples(rng, 4):
        bonds.addBond(*atoms[:2], rng.uniform(0.3, 0.6), rng.uniform(0, 1000))
        angles.addAngle(*atoms[:3], rng.uniform(0, np.pi), rng.uniform(0, 100))
        periodic.addTorsion(*atoms, int(rng.integers(1, 7)), rng.uniform(-3, 3), rng.normal(0, 5))
        ryckaert.addTorsion(*atoms, *rng.normal(0, 5, 6))
    for force in (bonds, angles, periodic, ryckaert):
        assert_kernels_match(system_of(force), lattice(), device)


@pytest.mark.parametrize(
    ("kind", "size", "variable"), [("Bond", 2, "r"), ("Angle", 3, "theta"), ("Torsion", 4, "theta")]
)
def test_custom_bonded_forces_follow_global_parameters(device, rng, kind, size, variable):
    force = getattr(openmm, f"Custom{kind}Force")(f"scale*k*({variable} - shift)^2")
    getattr(force, f"addPer{kind}Parameter")("k")
    force.addGlobalParameter("scale", 1.0)
    force.addGlobalParameter("shift", 0.4)
    for atoms in tuples(rng, size):
        getattr(force, f"add{kind}")(*atoms, [rng.uniform(1, 9)])
    assert_kernels_match(system_of(force), lattice(), device, {"scale": 0.3})


def test_forces_without_terms(device):
    forces = [
        openmm.HarmonicBondForce(),
        openmm.CMAPTorsionForce(),
        openmm.CustomTorsionForce("theta"),
        openmm.CustomCompoundBondForce(2, "distance(p1, p2)"),
        openmm.CustomCentroidBondForce(2, "distance(g1, g2)"),
        openmm.CustomHbondForce("distance(d1, a1)"),
        openmm.CustomExternalForce("x"),
    ]
    assert_kernels_match(system_of(*forces), lattice(), device)


def test_atoms_exactly_in_a_line_have_finite_forces(device):
    angles, torsions = openmm.HarmonicAngleForce(), openmm.PeriodicTorsionForce()
    angles.addAngle(0, 1, 2, np.pi, 500)
    torsions.addTorsion(0, 1, 2, 3, 1, 0, 0)
    torsions.addTorsion(0, 1, 2, 3, 2, 0, 1)
    positions = np.array([[[0, 0, 0], [0.1, 0, 0], [0.2, 0, 0], [0.3, 0.1, 0]]])
    energies, forces = by_kernels(system_of(angles, torsions, particles=4), positions, True, device)
    assert np.isfinite(energies).all()
    np.testing.assert_allclose(forces, 0, atol=1e-3)


def test_cmap_with_maps_of_two_sizes(device, rng):
    force = openmm.CMAPTorsionForce()
    for size in (5, 8, 24):
        force.addMap(size, rng.normal(0, 3, size * size).tolist())
    for i, atoms in enumerate(tuples(rng, 5)):
        force.addTorsion(1 + i % 2, *atoms[:4], *atoms[1:])
    assert_kernels_match(system_of(force), lattice(30), device)


@pytest.mark.parametrize(("cutoff", "switch"), [(False, False), (False, True), (True, False), (True, True)])
def test_nonbonded_with_offsets(device, rng, cutoff, switch):
    force = make_nonbonded(rng, int(cutoff))
    force.setUseSwitchingFunction(switch)
    force.setSwitchingDistance(0.35)
    force.setReactionFieldDielectric(20)
    force.addGlobalParameter("a", 0.5)
    force.addGlobalParameter("b", 0.25)
    force.addParticleParameterOffset("a", 0, 0.3, 0.05, 0.4)
    force.addParticleParameterOffset("b", 0, -0.2, 0, 0.1)
    force.addExceptionParameterOffset("a", 0, 0.2, -0.9, 0.3)
    assert_kernels_match(system_of(force), lattice(), device, {"a": 0.8})


@pytest.mark.parametrize("cutoff", [False, True])
@pytest.mark.parametrize("groups", [False, True])
def test_custom_nonbonded(device, rng, cutoff, groups):
    force = openmm.CustomNonbondedForce("mix(type1, type2)/r^3 + size1*size2/r")
    force.addPerParticleParameter("type")
    force.addGlobalParameter("g", 2.0)
    force.addComputedValue("size", "g + sqrt(type)")
    force.addTabulatedFunction("mix", openmm.Discrete2DFunction(2, 2, [1.0, -2.0, -2.0, 3.0]))
    for _ in range(N):
        force.addParticle([int(rng.integers(2))])
    force.createExclusionsFromBonds([(0, 1), (1, 2), (4, 3)], 2)
    force.setNonbondedMethod(int(cutoff))
    force.setCutoffDistance(0.6)
    force.setUseSwitchingFunction(cutoff)
    force.setSwitchingDistance(0.4)
    if groups:
        force.addInteractionGroup([2, 3, 4, 5, 9], [0, 1, 4, 5, 6])
        force.addInteractionGroup([5, 6, 7], [5, 6, 7])
    assert_kernels_match(system_of(force), lattice(), device)


@pytest.mark.parametrize("cutoff", [False, True])
@pytest.mark.parametrize("spacing", [0.35, 0.06])
def test_obc_also_with_spheres_inside_others(device, rng, cutoff, spacing):
    force = openmm.GBSAOBCForce()
    force.setNonbondedMethod(int(cutoff))
    force.setCutoffDistance(0.6)
    force.setSoluteDielectric(2)
    force.setSurfaceAreaEnergy(3)
    for i in range(N):
        force.addParticle(rng.normal(0, 0.4), rng.uniform(0.05, 0.1) if i else 0.25, rng.uniform(0.7, 0.9))
    assert_kernels_match(system_of(force), lattice(spacing=spacing), device)


@pytest.mark.parametrize("model", ["HCT", "OBC1", "OBC2", "GBn", "GBn2"])
@pytest.mark.parametrize("options", [{}, {"kappa": 1.2, "cutoff": 0.6, "SA": "ACE"}])
def test_the_five_generalized_born_models(device, rng, model, options):
    force = getattr(customgbforces, f"GBSA{model}Force")(**options)
    for _ in range(N):
        extra = rng.uniform(0.5, 1.5, 3).tolist() if model == "GBn2" else []
        force.addParticle([rng.normal(0, 0.4), rng.choice([0.12, 0.15, 0.17]), rng.uniform(0.7, 0.9), *extra])
    force.finalize()
    force.setNonbondedMethod(int("cutoff" in options))
    force.setCutoffDistance(0.6)
    assert_kernels_match(system_of(force), lattice(spacing=0.25), device)


@pytest.mark.parametrize("cutoff", [False, True])
def test_hydrogen_bonds(device, rng, cutoff):
    force = openmm.CustomHbondForce("d*a*cos(angle(d2, d1, a1))/distance(a1, d1) + sin(dihedral(d2, d1, a1, a3))")
    force.addPerDonorParameter("d")
    force.addPerAcceptorParameter("a")
    for i in range(3):
        force.addDonor(i, i + 3, -1, [rng.normal()])
    for i in (6, 9):
        force.addAcceptor(i, i + 1, i + 2, [rng.normal()])
    force.addExclusion(2, 0)
    force.setNonbondedMethod(int(cutoff))
    force.setCutoffDistance(0.7)
    assert_kernels_match(system_of(force), lattice(), device)


POINT_FUNCTIONS = (
    "pointdistance(x1, y1, z1, 2*x2, 0.5, z2) + pointangle(x1, y1, z1, x2, y2, z2, 1, 2, 3)"
    " + cos(pointdihedral(x1, y1, z1, x2, y2, z2, x3, y3, z3, (x1 + x2)/2, y3, 4))"
)


def test_compound_bonds_and_external_forces(device, rng):
    compound = openmm.CustomCompoundBondForce(3, POINT_FUNCTIONS)
    external = openmm.CustomExternalForce("k*(x^2 + y*z)")
    external.addPerParticleParameter("k")
    for atoms in tuples(rng, 3):
        compound.addBond(atoms)
        external.addParticle(atoms[0], [rng.normal()])
    assert_kernels_match(system_of(compound, external), lattice() + 1, device)


def test_centroid_bonds_by_mass_and_by_weight(device):
    force = openmm.CustomCentroidBondForce(3, f"k*distance(g1, g2)^2 + angle(g1, g2, g3) + {POINT_FUNCTIONS}")
    force.addPerBondParameter("k")
    force.addGroup([0, 1, 2])
    force.addGroup([2, 6, 7], [1.0, 5.0, 2.0])
    force.addGroup([11])
    force.addBond([0, 1, 2], [3.0])
    force.addBond([2, 0, 1], [7.0])
    assert_kernels_match(system_of(force), lattice(), device)


def test_collective_variables(device, rng):
    bond = openmm.CustomBondForce("g*r")
    bond.addGlobalParameter("g", 2.0)
    bond.addBond(0, 5)
    force = openmm.CustomCVForce("k*(length - 1)^2 + length*tanh(pairs/100)")
    force.addGlobalParameter("k", 5.0)
    force.addCollectiveVariable("length", bond)
    force.addCollectiveVariable("pairs", make_nonbonded(rng))
    assert_kernels_match(system_of(force), lattice(), device, {"g": 3.0})


@pytest.mark.parametrize("dimensions", [1, 2, 3])
@pytest.mark.parametrize("kind", ["discrete", "natural", "periodic"])
def test_tabulated_functions_inside_and_outside_their_range(device, rng, dimensions, kind):
    shape = (6, 4, 5)[:dimensions]
    values = rng.normal(size=shape)
    if kind == "periodic":
        values = np.pad(values[(slice(-1),) * dimensions], (0, 1), mode="wrap")
    arguments = [*(shape if dimensions > 1 else []), values.ravel(order="F").tolist()]
    if kind == "discrete":
        function = getattr(openmm, f"Discrete{dimensions}DFunction")(*arguments)
    else:
        limits = [-0.5, 4.0, 0.0, 3.0, 0.5, 5.0][: 2 * dimensions]
        function = getattr(openmm, f"Continuous{dimensions}DFunction")(*arguments, *limits, kind == "periodic")
    force = openmm.CustomCompoundBondForce(1, f"f({', '.join(['x1', 'y1', 'z1'][:dimensions])}) + z1*line(y1)")
    force.addTabulatedFunction("f", function)
    force.addTabulatedFunction("line", openmm.Continuous1DFunction([1.0, 2.0], 0, 4))
    force.addBond([0])
    assert_kernels_match(system_of(force, particles=1), rng.uniform(-1, 5.5, (200, 1, 3)), device)


def with_sites(system):
    sites = {
        1: openmm.TwoParticleAverageSite(0, 2, 0.3, 0.7),
        4: openmm.ThreeParticleAverageSite(3, 5, 9, 0.2, 0.5, 0.3),
        6: openmm.OutOfPlaneSite(7, 8, 10, 0.3, -0.4, 2.0),
        11: openmm.LocalCoordinatesSite(
            [10, 9, 8, 3], [0.7, 0.1, 0.1, 0.1], [-1, 1, 0, 0], [-1, 0, 0.5, 0.5], openmm.Vec3(-0.2, 0.1, 0.15)
        ),
    }
    for index, site in sites.items():
        system.setParticleMass(index, 0)
        system.setVirtualSite(index, site)
    return system, list(sites)


def test_virtual_sites_pass_their_forces_on(device, rng):
    system, sites = with_sites(system_of(make_nonbonded(rng)))
    positions = lattice(spacing=0.6)
    positions[:, sites] = 0
    assert_kernels_match(system, positions, device)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_scripted_sites_match_openmm_even_when_one_stands_on_another():
    system, sites = with_sites(system_of())
    system.setParticleMass(0, 0)
    system.setVirtualSite(0, openmm.OutOfPlaneSite(11, 2, 3, 0.1, 0.2, 1.0))
    context = context_of(system)
    context.setPositions(lattice()[0])
    context.computeVirtualSites()
    expected = torch.tensor(context.getState(getPositions=True).getPositions(asNumpy=True)._value)[None]
    given = expected.index_fill(1, torch.tensor([0, *sites]), torch.nan)
    module = torch.jit.script(VirtualSites(system))
    torch.testing.assert_close(module(given), expected)
    torch.testing.assert_close(module(given.float()), expected.float())
    assert not VirtualSites(system).state_dict()
    assert torch.equal(torch.jit.script(VirtualSites(system_of()))(expected), expected)
