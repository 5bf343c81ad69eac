"""Molecules for tests. Every factory returns (system, topology, positions), with positions (N, 3) in nm.

peptide("ACE ALA NME", constraints=app.HBonds)     # one of OpenMM's force fields
generic("butane"), generic("CC(=O)OC")             # a small force field, by name or by SMILES
generic(Graph(["C", "O"], [(0, 1, 2)]))            # or from elements and bond orders; hydrogens are filled in
generic(random_graph(seed))
chain(4)                                           # beads with made-up masses; the topology is None
"""

import math
import re
import runpy
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import openmm
from openmm import app

from openmmfalcon.molecule.builder import embed
from openmmfalcon.molecule.chemistry import Chemistry
from openmmfalcon.molecule.elements import COVALENT_RADII, AtomKind
from openmmfalcon.molecule.graph import BondGraph, pair
from openmmfalcon.molecule.held import HeldConfiguration
from openmmfalcon.molecule.molecule import perceive
from openmmfalcon.molecule.potential import minimise
from openmmfalcon.molecule.snapshot import Snapshot
from openmmfalcon.molecule.stereo import find_candidates
from openmmfalcon.molecule.terms import read_terms

SMILES = {
    "acetic_acid": "CC(=O)O",
    "acetonitrile": "CC#N",
    "benzene": "c1ccccc1",
    "butane": "CCCC",
    "butyne": "CCC#C",
    "cyclohexane": "C1CCCCC1",
    "decalin": "C1CCC2CCCCC2C1",
    "dichloroethene": "ClC=CCl",
    "ethane": "CC",
    "ethylmethylamine": "CCNC",
    "hydrogen_sulfide": "S",
    "methylacetamide": "CC(=O)NC",
    "methylcyclohexane": "CC1CCCCC1",
    "norbornane": "C1CC2CCC1C2",
    "toluene": "Cc1ccccc1",
}
VALENCES = {"H": 1, "B": 3, "C": 4, "N": 3, "O": 2, "F": 1, "P": 3, "S": 2, "Cl": 1, "Br": 1}
STRUCTURES = Path(__file__).parents[1] / "examples" / "structures"

peptide_topology = runpy.run_path(str(STRUCTURES / "make_structures.py"))["peptide_topology"]


def peptide(sequence, forcefields=("amber99sbildn.xml", "amber99_obc.xml"), constraints=None, **create_system_options):
    """A natural peptide at a local minimum. The default force field is the FALCON paper's for the dipeptide."""
    topology = peptide_topology(sequence)
    system = app.ForceField(*forcefields).createSystem(topology, constraints=constraints, **create_system_options)
    return system, topology, perceive(Snapshot(system, topology=topology)).positions


class Graph(NamedTuple):
    """Element symbols, bonds (i, j, order) with 1.5 for aromatic, and any formal charges by atom."""

    elements: list
    bonds: list
    charges: dict | None = None

    def with_hydrogens(self):
        elements, bonds = list(self.elements), list(self.bonds)
        for atom, symbol in enumerate(self.elements):
            used = sum(order for *ends, order in self.bonds if atom in ends)
            for _ in range(int(VALENCES[symbol] + (self.charges or {}).get(atom, 0) - used)):
                bonds.append((atom, len(elements), 1))
                elements.append("H")
        return Graph(elements, bonds, self.charges)


def parse_smiles(text):
    """The Graph of a SMILES with branches, ring digits, aromatic c and n, and ions such as [N+]. No stereochemistry."""
    graph = Graph([], [], {})
    aromatic, branches, open_rings = [], [], {}
    previous = order = None

    def bond(i, j):
        graph.bonds.append((i, j, order or (1.5 if aromatic[i] and aromatic[j] else 1)))

    for token in re.findall(r"\[\w+[+-]\]|Cl|Br|.", text):
        if token in ("-", "=", "#"):
            order = "-=#".index(token) + 1
            continue
        if token == "(":
            branches.append(previous)
        elif token == ")":
            previous = branches.pop()
        elif token in open_rings:
            bond(open_rings.pop(token), previous)
        elif token.isdigit():
            open_rings[token] = previous
        else:
            atom = len(graph.elements)
            graph.elements.append(token.strip("[]+-").capitalize())
            graph.charges[atom] = token.count("+") - token.count("-")
            aromatic.append(token.islower())
            if previous is not None:
                bond(previous, atom)
            previous = atom
        order = None
    return graph


def random_graph(seed, heavy_atoms=10):
    """About that many heavy atoms in chains and in plain, aromatic, fused, spiro and bridged rings."""
    rng = np.random.default_rng(seed)
    graph = Graph(["C"], [])

    def spare(atom):
        return VALENCES[graph.elements[atom]] - sum(order for *ends, order in graph.bonds if atom in ends)

    def grow(start, symbols, orders, end=None):
        path = [start, *range(len(graph.elements), len(graph.elements) + len(symbols))]
        graph.elements.extend(symbols)
        graph.bonds.extend(zip(path, path[1:] + [end] * (end is not None), orders, strict=False))
        return path[-1]

    while len(graph.elements) < heavy_atoms:
        atom = int(rng.choice([atom for atom in range(len(graph.elements)) if spare(atom) >= 1]))
        move = rng.choice(["atom", "atom", "double", "triple", "phenyl", "ring", "ring", "ear", "ear"])
        if move == "atom":
            grow(atom, [str(rng.choice(["C", "C", "N", "O", "S"]))], [1])
        elif move in ("double", "triple"):
            grow(atom, ["C", "C"], [1, 2 if move == "double" else 3])
        elif move == "phenyl":
            ipso = grow(atom, ["C"], [1])
            grow(ipso, ["C"] * 5, [1.5] * 6, ipso)
        elif move == "ring" and spare(atom) >= 2 and graph.elements[atom] == "C":
            size = int(rng.integers(3, 8))
            if all(order == 1 for *ends, order in graph.bonds if atom in ends):
                grow(atom, ["C"] * (size - 1), [1] * size, atom)
        elif move == "ear":
            # A new path between two atoms of one saturated ring that has no such path yet.
            skeleton = nx.Graph([bond[:2] for bond in graph.bonds if bond[2] == 1])
            for ring in nx.biconnected_components(skeleton):
                if atom in ring and 5 <= len(ring) <= 6 and skeleton.subgraph(ring).number_of_edges() == len(ring):
                    for other in rng.permutation([other for other in ring - {atom} if spare(other) >= 1])[:1]:
                        length = 3 if skeleton.has_edge(atom, other) else 2
                        grow(atom, ["C"] * length, [1] * (length + 1), int(other))
    return graph


def generic(graph, constraints=None, hydrogen_mass=None):
    """A molecule at a local minimum of a small force field: bonds, angles, torsions, impropers and Lennard-Jones.

    `graph` is a Graph, a SMILES or a key of SMILES. Heavy atoms keep their order, and hydrogens follow them.
    Stereocentres come out with either hand, and double bonds trans.
    """
    graph = (parse_smiles(SMILES.get(graph, graph)) if isinstance(graph, str) else graph).with_hydrogens()
    orders = {pair(i, j): order for i, j, order in graph.bonds}
    bonds = BondGraph(range(len(graph.elements)), orders)
    topology = app.Topology()
    residue = topology.addResidue("MOL", topology.addChain())
    atoms = [topology.addAtom(f"{s}{n}", app.Element.getBySymbol(s), residue) for n, s in enumerate(graph.elements)]
    masses = np.array([atom.element.mass._value for atom in atoms])
    system, springs = openmm.System(), openmm.HarmonicBondForce()
    for (i, j), order in orders.items():
        topology.addBond(atoms[i], atoms[j])
        length = sum(COVALENT_RADII[graph.elements[end]] for end in (i, j)) - 0.025 * math.log(order)
        has_hydrogen = graph.elements[j] == "H"
        if constraints is app.AllBonds or (constraints is app.HBonds and has_hydrogen):
            system.addConstraint(i, j, length)
        else:
            springs.addBond(i, j, length, 2.5e5 * order)
        if has_hydrogen and hydrogen_mass:
            masses[[i, j]] += np.array([-1, 1]) * (hydrogen_mass - masses[j])
    nonbonded = openmm.NonbondedForce()
    for symbol, mass in zip(graph.elements, masses, strict=True):
        system.addParticle(mass)
        nonbonded.addParticle(0, *((0.24, 0.06) if symbol == "H" else (0.33, 0.4)))
    nonbonded.createExceptionsFromBonds(list(orders), 0.5, 0.5)
    for force in (springs, *_angles_and_torsions(graph.elements, bonds, orders), nonbonded):
        system.addForce(force)

    chemistry = Chemistry(bonds, dict(enumerate(map(AtomKind, graph.elements))), read_terms(system, {}), None)
    candidates = find_candidates(chemistry, masses)
    torsions = tuple(torsion for torsion in candidates.torsions if not bonds.ring_size(*torsion.atoms[1:3]))
    start = embed(chemistry, len(atoms), HeldConfiguration(candidates.centres, torsions), None)
    return system, topology, minimise(system, {}, start)


def _angles_and_torsions(elements, bonds, orders):
    neighbours = bonds.neighbours
    pi = {atom: sum(orders[pair(atom, other)] - 1 for other in neighbours[atom]) for atom in neighbours}
    unsaturated = {atom for atom in neighbours if pi[atom] and elements[atom] in ("C", "N")}
    linear = {atom for atom in unsaturated if pi[atom] == 2 and len(neighbours[atom]) == 2}
    amides = {
        n for n in neighbours if elements[n] == "N" and len(neighbours[n]) == 3 and unsaturated & {*neighbours[n]}
    }
    flat = (unsaturated | amides) - linear
    angles, torsions = openmm.HarmonicAngleForce(), openmm.PeriodicTorsionForce()
    for centre, bonded in neighbours.items():
        usual = 180 if centre in linear else 120 if centre in flat else 100 if elements[centre] in "PS" else 109.5
        if bonds.ring_size(centre) == 3:
            usual = 150 if centre in flat else 116
        for i, k in combinations(bonded, 2):
            degrees = {3: 60, 4: 90}.get(bonds.ring_size(i, centre, k), usual)
            angles.addAngle(i, centre, k, math.radians(degrees), 400)
        if centre in flat and len(bonded) == 3:
            torsions.addTorsion(bonded[0], bonded[1], centre, bonded[2], 2, math.pi, 10)
    for (j, k), order in orders.items():
        paths = [(i, j, k, m) for i, m in product(bonds.others(j, k), bonds.others(k, j)) if i != m]
        if {j, k} <= flat:
            is_amide = any(
                n in amides and any(elements[o] in "NOS" and orders[pair(c, o)] == 2 for o in neighbours[c])
                for n, c in ((j, k), (k, j))
            )
            periodicity, phase, barrier = 2, math.pi, {2: 200, 1.5: 120}.get(order, 70 if is_amide else 15)
        else:
            periodicity, phase, barrier = 3, 0, 2 if {j, k} & flat else 11
        for path in paths if not {j, k} & linear else ():
            torsions.addTorsion(*path, periodicity, phase, barrier / 2 / len(paths))
    return angles, torsions


def chain(n, masses=None, length=0.2, stiffness=5e4, angle=1.9, angle_stiffness=100.0, barrier=4.0, rigid=False):
    """Beads with harmonic or rigid bonds, harmonic angles, and the torsion energy barrier / 2 · (1 + cos 3φ)."""
    system = openmm.System()
    springs, angles, torsions = openmm.HarmonicBondForce(), openmm.HarmonicAngleForce(), openmm.PeriodicTorsionForce()
    for i in range(n):
        system.addParticle(50.0 if masses is None else masses[i])
        if i >= 1 and rigid:
            system.addConstraint(i - 1, i, length)
        elif i >= 1:
            springs.addBond(i - 1, i, length, stiffness)
        if i >= 2 and angle_stiffness:
            angles.addAngle(i - 2, i - 1, i, angle, angle_stiffness)
        if i >= 3 and barrier:
            torsions.addTorsion(i - 3, i - 2, i - 1, i, 3, 0, barrier / 2)
    for force in (springs, angles, torsions):
        system.addForce(force)
    zigzag = [(i * math.sin(angle / 2), i % 2 * math.cos(angle / 2), 0) for i in range(n)]
    return system, None, length * np.array(zigzag)


def shuffled(system, positions, order):
    """The System of `generic` or `chain`, and its positions, with particle i moved to place order.index(i)."""
    new_index = {str(old): str(new) for new, old in enumerate(order)}
    root = ElementTree.fromstring(openmm.XmlSerializer.serialize(system))
    for node in root.iter():
        node.attrib.update({key: new_index[node.get(key)] for key in ("p1", "p2", "p3", "p4") if key in node.attrib})
        if node.tag == "Particles":
            node[:] = [node[old] for old in order]
    return openmm.XmlSerializer.deserialize(ElementTree.tostring(root, encoding="unicode")), positions[list(order)]
