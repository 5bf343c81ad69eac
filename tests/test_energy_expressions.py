"""The expression compiler and the interpreter, against OpenMM's own evaluation of the same text."""

import itertools

import numpy as np
import openmm
import pytest
import torch
from test_energy_forces import assert_kernels_match, reference, system_of

from openmmfalcon.energy import _native
from openmmfalcon.energy.kernels import Kernels

pytest_plugins = ["simulated_gpu"]


def external(expression):
    force = openmm.CustomExternalForce(expression)
    force.addParticle(0)
    return system_of(force, particles=1)


FUNCTIONS = {
    **dict.fromkeys(["sin(x)", "cos(x)", "atan(x)", "atan2(x, y)", "tanh(x)", "erf(x)", "exp(x)", "abs(x)"], (-20, 20)),
    **dict.fromkeys(["floor(x)*y", "ceil(x)*y", "step(x)*y", "min(x, y)", "max(x, y)", "cosh(x)", "sinh(x)"], (-3, 3)),
    **dict.fromkeys(["square(x)", "cube(x)", "recip(x)", "x^-3", "x^floor(y)", "delta(floor(x))*y"], (-3, 3)),
    **dict.fromkeys(["log(x)", "sqrt(x)", "x^1.5", "x^-0.5", "x^0.37", "x^0", "2^log(x)"], (1e-3, 1e3)),
    **dict.fromkeys(["tan(x)", "sec(x)", "csc(x)", "cot(x)", "x^y", "erfc(x)"], (0.1, 1.4)),
    **dict.fromkeys(["asin(x)", "acos(x)", "tanh(x/100)*100"], (-0.99, 0.99)),
}


@pytest.mark.parametrize("instruction_set", _native.INSTRUCTION_SETS)
def test_every_function_has_single_precision_on_every_instruction_set(instruction_set):
    rng = np.random.default_rng(0)
    for expression, limits in FUNCTIONS.items():
        system = external(expression)
        positions = rng.uniform(*limits, (150, 1, 3)).astype(np.float32)
        kernels = Kernels(system, [0], {})
        kernels.instruction_set = instruction_set
        found = kernels.evaluate([0], torch.from_numpy(positions), True, 1)
        for values, expected in zip(found, reference(system, positions), strict=True):
            np.testing.assert_allclose(values, expected, rtol=2e-6, atol=5e-7, err_msg=expression)


@pytest.mark.parametrize("expression", ["erf(x) + erfc(y)*abs(z)", "x^y + exp(-z)*log(y)", "min(x, y)*tanh(max(y, z))"])
def test_the_rarer_functions_on_every_device(device, expression):
    assert_kernels_match(external(expression), np.random.default_rng(0).uniform(0.2, 1.8, (40, 1, 3)), device)


@pytest.mark.parametrize("instruction_set", _native.INSTRUCTION_SETS)
@pytest.mark.parametrize(
    ("expression", "x", "expected"),
    [
        ("exp(x)", -1e30, 0.0),
        ("exp(x)", 1e30, np.inf),
        ("log(x)", 0.0, -np.inf),
        ("log(x)", -1.0, np.nan),
        ("log(1/x)", 0.0, np.inf),
        ("exp(log(x))", -1.0, np.nan),
        ("tanh(x)", 1e30, 1.0),
        ("tanh(x)", -1e30, -1.0),
        ("x^0.3", 0.0, 0.0),
        ("x^0.3", -1.0, np.nan),
        ("atan2(x, x)", 0.0, 0.0),
        ("sin(x)", 1e9, np.nan),
    ],
)
def test_functions_at_the_ends_of_their_range(instruction_set, expression, x, expected):
    kernels = Kernels(external(expression), [0], {})
    kernels.instruction_set = instruction_set
    energies, _ = kernels.evaluate([0], torch.full((1, 1, 3), x, dtype=torch.float64), False, 1)
    np.testing.assert_equal(energies.numpy(), [expected])


@pytest.mark.parametrize(
    "expression",
    [
        "-x^2 + 2^-y - x^y^2",
        "x/y/z - x - y - z + x*-y/z",
        "1e-1*x + .5E+1*y + 2.*z",
        "a + b; a = 2*b; b = x*c; c = y;",
        "x; x = 2*x; x = y + x",
        "lambda*or; lambda = x; or = sin(y)*sin; sin = z",
        "x; unused = nowhere + 1",
        "select(step(x - 1), sqrt(x - 1), log(1 - x))",
        "select(floor(x), select(floor(y), sqrt(y - 1), z), 3)",
        "7",
    ],
)
def test_grammar_and_choices(expression):
    assert_kernels_match(external(expression), np.random.default_rng(0).uniform(0.2, 1.8, (40, 1, 3)))


# Each keeps values of order one, so that single precision can be held to one tolerance.
FORMS = [
    "({} + {})",
    "({} - {})",
    "({}*{})",
    "-{}",
    "{}/(1 + {}^2)",
    "sin({})",
    "cos({})",
    "tanh({})",
    "atan({})",
    "erf({})",
    "erfc({})",
    "exp(-({})^2)",
    "log(1 + ({})^2)",
    "sqrt(1 + ({})^2)",
    "(2 + cos({}))^-3",
    "(2 + sin({}))^tanh({})",
    "atan2({}, 2 + sin({}))",
    "abs({} + 0.123)",
    "min({}, {} + 0.0123)",
    "max({}, {} - 0.0123)",
    "select(step({} - 0.321), {}, {})",
]


def random_expression(rng, leaves, depth):
    if depth == 0 or rng.random() < 0.1:
        return str(rng.choice([*leaves, "0", "1", f"{rng.uniform(0, 2):.3f}"]))
    form = rng.choice(FORMS[:4] if rng.random() < 0.4 else FORMS)
    return form.format(*(f"({random_expression(rng, leaves, depth - 1)})" for _ in range(form.count("{}"))))


@pytest.mark.parametrize("seed", range(60))
def test_random_compound_expressions(seed):
    rng = np.random.default_rng(seed)
    leaves = ["a", "b", "g", "x1", "z4", "distance(p1, p3)", "angle(p2, p3, p4)", "dihedral(p1, p2, p3, p4)"]
    text = f"{random_expression(rng, [*leaves, 's', 's'], 4)}; s = {random_expression(rng, leaves, 2)}"
    force = openmm.CustomCompoundBondForce(4, text)
    force.addGlobalParameter("g", rng.normal())
    force.addPerBondParameter("a")
    force.addPerBondParameter("b")
    for _ in range(3):
        force.addBond(rng.permutation(6)[:4].tolist(), [rng.normal(), rng.integers(2)])
    assert_kernels_match(system_of(force, particles=6), rng.normal(0, 0.5, (5, 6, 3)))


def test_many_live_values_and_a_particle_named_twice_in_batches_of_every_shape():
    """The derivatives of a long product keep many values alive at once."""
    rng = np.random.default_rng(0)
    factors = [f"(1 + sin({k}*distance(p{k % 3 + 1}, p4) + a*y{k % 4 + 1})/9)" for k in range(24)]
    force = openmm.CustomCompoundBondForce(4, "*".join(factors))
    force.addPerBondParameter("a")
    for particles in ([0, 1, 2, 3], [4, 4, 1, 0]):
        force.addBond(particles, [rng.normal()])
    system, positions = system_of(force, particles=5), rng.normal(0, 0.1, (161, 5, 3))
    kernels = Kernels(system, [0], {})
    expected = reference(system, positions)
    for instruction_set, count in itertools.product(_native.INSTRUCTION_SETS, (1, 97, 128, 161)):
        kernels.instruction_set = instruction_set
        found = kernels.evaluate([0], torch.from_numpy(positions[:count]), True, 1)
        np.testing.assert_allclose(found[0], expected[0][:count], rtol=1e-5)
        np.testing.assert_allclose(found[1], expected[1][:count], rtol=0, atol=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_random_generalized_born_expressions(seed):
    rng = np.random.default_rng(seed)
    force = openmm.CustomGBForce()
    force.addPerParticleParameter("q")
    for _ in range(5):
        force.addParticle([rng.normal()])
    force.addExclusion(1, 3)
    kinds = [force.ParticlePair, force.ParticlePairNoExclusions]
    force.addComputedValue("u", f"r*{random_expression(rng, ['r', 'q1', 'q2'], 2)}/4", kinds[seed % 2])
    force.addComputedValue("v", f"sin(u + {random_expression(rng, ['u', 'q', 'x'], 2)})", force.SingleParticle)
    force.addEnergyTerm(random_expression(rng, ["u", "v", "q", "y"], 3), force.SingleParticle)
    force.addEnergyTerm(random_expression(rng, ["r", "u1*u2", "v1 + v2", "q1*q2"], 3), kinds[seed // 2 % 2])
    assert_kernels_match(system_of(force, particles=5), rng.normal(0, 0.5, (5, 5, 3)))
