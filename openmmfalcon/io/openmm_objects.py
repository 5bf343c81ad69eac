"""Topologies and Systems as plain data, which can be read back without running any code."""

from typing import Any
from xml.etree import ElementTree

import openmm
from openmm import app

from openmmfalcon.errors import FalconError

_BOND_TYPES = {repr(kind): kind for kind in (app.Single, app.Double, app.Triple, app.Aromatic, app.Amide)}


def topology_to_json(topology: app.Topology) -> dict[str, Any]:
    box = topology.getPeriodicBoxVectors()
    return {
        "chains": [chain.id for chain in topology.chains()],
        "residues": [[each.name, each.chain.index, each.id, each.insertionCode] for each in topology.residues()],
        "atoms": [
            [atom.name, atom.element and atom.element.symbol, atom.residue.index, atom.id, _charge(atom)]
            for atom in topology.atoms()
        ],
        "bonds": [[bond[0].index, bond[1].index, repr(bond.type), bond.order] for bond in topology.bonds()],
        "box": None if box is None else [list(map(float, row)) for row in box.value_in_unit(openmm.unit.nanometer)],
    }


def topology_from_json(fields: dict[str, Any]) -> app.Topology:
    topology = app.Topology()
    chains = [topology.addChain(name) for name in fields["chains"]]
    residues = [topology.addResidue(name, chains[chain], *labels) for name, chain, *labels in fields["residues"]]
    atoms = []
    for name, symbol, residue, label, charge in fields["atoms"]:
        atoms.append(topology.addAtom(name, symbol and app.Element.getBySymbol(symbol), residues[residue], label))
        atoms[-1].formalCharge = charge
    for i, j, kind, order in fields["bonds"]:
        topology.addBond(atoms[i], atoms[j], _BOND_TYPES.get(kind), order)
    if fields["box"] is not None:
        topology.setPeriodicBoxVectors(tuple(openmm.Vec3(*row) for row in fields["box"]))
    return topology


def harmless_xml(system: openmm.System) -> str | None:
    """The System's XML, or None if reading that would run code."""
    xml = openmm.XmlSerializer.serialize(system)
    return xml if _is_harmless(ElementTree.fromstring(xml)) else None


def system_from_xml(xml: str) -> openmm.System:
    """The System of `harmless_xml`. Any other XML is refused before OpenMM sees it."""
    try:
        root = ElementTree.fromstring(xml)
        if root.tag == "System" and _is_harmless(root):
            # Written anew, so that OpenMM's parser cannot find anything that this one passed over.
            return openmm.XmlSerializer.deserialize(ElementTree.tostring(root, encoding="unicode"))
        reason = "it has a force that may run code"
    except (ElementTree.ParseError, ValueError, openmm.OpenMMException) as error:
        reason = str(error)
    raise FalconError(f"The System in the ensemble's file cannot be used: {reason}. Sample the ensemble again.")


def _is_harmless(root: ElementTree.Element) -> bool:
    """OpenMM builds the class that a `type` names. A PythonForce is a pickle, and a plugin's force may be anything."""
    types = {node.attrib["type"] for node in root.iter() if "type" in node.attrib}
    return all(name.lstrip("-").isdigit() or (hasattr(openmm, name) and name != "PythonForce") for name in types)


def _charge(atom: app.Atom) -> int | None:
    # Older releases of OpenMM have no formal charges.
    return getattr(atom, "formalCharge", None)
