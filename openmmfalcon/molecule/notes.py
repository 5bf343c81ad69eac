"""Things about the held configuration that the user may not expect."""

from collections.abc import Collection, Iterator

from openmmfalcon.molecule.chemistry import Chemistry
from openmmfalcon.molecule.graph import Pair
from openmmfalcon.molecule.held import HeldConfiguration, HeldTorsion
from openmmfalcon.molecule.labels import Labels
from openmmfalcon.molecule.stereo import HIGH_BARRIER


def torsion_notes(
    held: HeldConfiguration, soft: Collection[HeldTorsion], chemistry: Chemistry, labels: Labels
) -> Iterator[str]:
    """Point out cis and N-substituted peptide bonds that are held, and double bonds too `soft` to be."""
    for torsion in held.torsions:
        axis = torsion.atoms[1:3]
        if torsion.kind != "peptide bond":
            continue
        remedy = f"To sample both forms, pass free=[{axis}]."
        if torsion.value == 0:
            yield f"The peptide bond {labels.join(axis)} is cis in the start structure, and is held so. {remedy}"
        elif all(len(chemistry.heavy_neighbours(atom)) == 3 for atom in axis):
            yield f"The N-substituted peptide bond {labels.join(axis)} is held trans, but may be partly cis. {remedy}"
    for torsion in soft:
        if torsion.stereogenic:
            axis = torsion.atoms[1:3]
            yield (
                f"The {torsion.kind} {labels.join(axis)} has a barrier below {HIGH_BARRIER:g} kJ/mol in this System, "
                f"so both forms are sampled. To keep the one that you start from, pass hold=[{axis}]."
            )


def atropisomer_notes(
    chemistry: Chemistry, classes: dict[int, int], named: Collection[Pair], labels: Labels
) -> Iterator[str]:
    """Point out single bonds between two flat, unsymmetrical groups that have three or more ortho substituents."""
    graph = chemistry.graph

    def hindrance(end: int, other: int) -> int | None:
        sides = graph.others(end, other)
        is_flat = chemistry.is_trigonal_carbon(end) or (chemistry.symbol(end) == "N" and len(sides) == 2)
        if not is_flat or len(sides) != 2 or classes[sides[0]] == classes[sides[1]]:
            return None
        return sum(len(chemistry.heavy_neighbours(side)) > 2 for side in sides)

    for i, j in graph.bonds:
        if (i, j) in named or (i, j) in chemistry.double_bonds or graph.ring_size(i, j):
            continue
        near, far = hindrance(i, j), hindrance(j, i)
        is_aryl = any(chemistry.is_trigonal_carbon(end) and graph.ring_size(end) for end in (i, j))
        if is_aryl and near is not None and far is not None and near + far >= 3:
            yield (
                f"Rotation about {labels.join((i, j))} is hindered, so the molecule may be an atropisomer. Both twists "
                f"are sampled. To keep the one that you start from, pass hold=[{(i, j)}]."
            )
