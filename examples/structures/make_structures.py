"""Write the PDB files beside this script, from OpenMM's residue templates and openmmfalcon's start builder."""

from pathlib import Path
from xml.etree import ElementTree

from openmm import app, unit

from openmmfalcon.molecule.molecule import perceive
from openmmfalcon.molecule.snapshot import Snapshot

SEQUENCES = {
    "alanine_dipeptide": "ACE ALA NME",
    "alanine_tetrapeptide": "ACE ALA ALA ALA NME",
    "trialanine": "ALA ALA ALA",
    "hexaalanine": "ALA ALA ALA ALA ALA ALA",
    "proline_dipeptide": "ACE PRO NME",
}


def peptide_topology(sequence: str) -> app.Topology:
    """A chain of ff14SB residues, such as "ACE ALA NME". Uncapped ends are charged."""
    templates = ElementTree.parse(Path(app.__file__).parent / "data" / "amber14" / "protein.ff14SB.xml")
    topology = app.Topology()
    only_chain = topology.addChain()
    names = sequence.split()
    carbonyl = None
    for index, name in enumerate(names):
        prefix = "" if name in ("ACE", "NME", "NHE") else {0: "N", len(names) - 1: "C"}.get(index, "")
        template = templates.find(f"Residues/Residue[@name='{prefix}{'HIE' if name == 'HIS' else name}']")
        residue = topology.addResidue(name, only_chain)
        atom_names = [atom.get("name") for atom in template.iter("Atom")]
        atoms = {atom: topology.addAtom(atom, app.Element.getBySymbol(atom[0]), residue) for atom in atom_names}
        for bond in template.iter("Bond"):
            topology.addBond(atoms[bond.get("atomName1")], atoms[bond.get("atomName2")])
        if carbonyl is not None:
            topology.addBond(carbonyl, atoms["N"])
        carbonyl = atoms.get("C")
    return topology


def main() -> None:
    forcefield = app.ForceField("amber14-all.xml", "implicit/obc1.xml")
    for name, sequence in SEQUENCES.items():
        topology = peptide_topology(sequence)
        positions = perceive(Snapshot(forcefield.createSystem(topology), topology=topology)).positions
        with Path(__file__).with_name(f"{name}.pdb").open("w") as file:
            # No header, since it holds the date.
            app.PDBFile.writeModel(topology, (positions - positions.mean(axis=0)) * unit.nanometer, file)
            app.PDBFile.writeFooter(topology, file)


if __name__ == "__main__":
    main()
