import math

import openmm
import peroxide
import pytest
from molecules import STRUCTURES
from openmm import app

from openmmfalcon import BatchedEnergy, FalconError
from openmmfalcon.cli.files import expand, find_molecules
from openmmfalcon.cli.inputs import read_input
from openmmfalcon.cli.settings import SOLVENTS, Settings

DIPEPTIDE = STRUCTURES / "alanine_dipeptide.pdb"
AMBER14 = ["amber14-all.xml"]


def read(files, solvent="vacuum", **options):
    return read_input(expand(files), Settings(solvent=solvent, **options))


def energy(system, positions):
    return BatchedEnergy(system, energy="context").energies([positions])._value[0]


def start_energy(files, *arguments, **options):
    molecule = read(files, *arguments, **options)
    assert not molecule.system.usesPeriodicBoundaryConditions()
    return energy(molecule.system, molecule.positions)


def as_on_windows(folder):
    """Every file gets CRLF and a byte-order mark, and all but an included one an upper-case suffix."""
    for file in list(folder.iterdir()):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
        if file.suffix != ".itp":
            file.rename(file.with_name(f"péroxyde d'H{file.suffix.upper()}"))


@pytest.mark.parametrize("form", peroxide.FORMATS)
def test_each_format_gives_the_formula_however_it_is_saved(form, tmp_path):
    folder = tmp_path / "mes molécules"
    assert start_energy(peroxide.write(folder, form)) == pytest.approx(peroxide.start_energy(), abs=1e-3)
    as_on_windows(folder)
    assert start_energy([folder]) == pytest.approx(peroxide.start_energy(), abs=1e-3)


def charmm_with(options, folder, suffix):
    """Peroxide's CHARMM files with these options after NONBONDED, in a parameter or a stream file."""
    psf, crd, prm = peroxide.write(folder, "charmm")
    text = prm.read_text().replace("nbxmod 5 e14fac 1.0", options).replace("*\n\nATOMS", "* ----\nATOMS")
    parameters = prm.with_suffix(suffix)
    parameters.write_text(text if suffix == ".prm" else f"* A stream\n*\nread -\n  para card flex\n{text}")
    return [psf, crd, parameters]


@pytest.mark.parametrize("suffix", [".prm", ".str"])
@pytest.mark.parametrize(
    "options",
    [
        "nbxmod 5 -\ne14fac 0.5",
        "nbxmod 5 - \t\ne14fac 0.5",
        "nbxmod 5 - ! goes on -\ne14fac 0.5",
        "nbxmod 5 -\n\n! was e14fac 1.0\n  e14fac 0.5",
        "nbxmod 5 e14fac-\n  0.5",
        "NBXM 5 E14F 0.5",
    ],
)
def test_charmms_scale_of_1_4_charges_is_read_however_it_is_written(options, suffix, tmp_path):
    files = charmm_with(options, tmp_path, suffix)
    hydrogens = read(files).positions[::3]._value
    coulomb = 138.935456 * 0.4**2 / (math.dist(*hydrogens) / 10)
    assert start_energy(files) == pytest.approx(peroxide.start_energy() - coulomb / 2, abs=1e-3)


@pytest.mark.parametrize("options", ["nbxmod 5 - see below\ne14fac 0.5", "nbxmod 5\ne14fac 0.5"])
def test_charmm_options_that_would_be_lost_are_refused(options, tmp_path):
    with pytest.raises(FalconError, match=r"peroxide.prm.*E14FAC 0.5.*NONBONDED"):
        read(charmm_with(options, tmp_path, ".prm"))


@pytest.mark.parametrize("form", ["gromacs", "charmm", "system"])
def test_an_added_solvent_is_that_of_openmms_amber_reader(form, tmp_path):
    prmtop = app.AmberPrmtopFile(str(peroxide.FOLDER / "peroxide.prmtop"))
    files = peroxide.write(tmp_path, form)
    expected = energy(prmtop.createSystem(implicitSolvent=app.OBC1), read(files).positions)
    assert abs(expected - peroxide.start_energy()) > 10
    assert start_energy(files, "obc1") == pytest.approx(expected, abs=1e-3)
    assert start_energy(peroxide.write(tmp_path, "amber"), "obc1") == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("solvent", SOLVENTS[1:])
def test_a_pdb_file_in_a_solvent_is_openmms_own_system(solvent):
    pdb = app.PDBFile(str(DIPEPTIDE))
    system = app.ForceField(*AMBER14, f"implicit/{solvent}.xml").createSystem(pdb.topology, constraints=app.HBonds)
    molecule = read([DIPEPTIDE], solvent, forcefield=AMBER14, constraints="hbonds")
    assert molecule.system.getNumConstraints() == 12
    assert energy(molecule.system, molecule.positions) == pytest.approx(energy(system, pdb.positions), abs=1e-3)


def test_pdbx_and_pdb_agree_as_on_windows(tmp_path):
    pdb, options = app.PDBFile(str(DIPEPTIDE)), {"forcefield": ["amber99sbildn.xml"]}
    for writer, name in ((app.PDBFile, "a.pdb"), (app.PDBxFile, "a.cif")):
        with (tmp_path / name).open("w") as file:
            writer.writeFile(pdb.topology, pdb.positions, file)
    as_on_windows(tmp_path)
    for file in tmp_path.iterdir():
        assert start_energy([file], **options) == pytest.approx(start_energy([DIPEPTIDE], **options), abs=1e-3)


def test_no_solvent_is_guessed_and_a_box_is_reported(tmp_path):
    for form in ("amber", "gromacs", "charmm"):
        with pytest.raises(FalconError, match="Choose one with --solvent"):
            read(peroxide.write(tmp_path, form), None)
    with pytest.raises(FalconError, match="Choose one with --solvent"):
        read([DIPEPTIDE], None, forcefield=AMBER14)
    with pytest.raises(FalconError, match="already comes with"):
        read([DIPEPTIDE], "vacuum", forcefield=[*AMBER14, "implicit/obc2.xml"])
    assert read(peroxide.write(tmp_path, "system"), None).solvent.startswith("vacuum")
    assert "periodic box in the files is ignored" in read(peroxide.write(tmp_path, "gromacs")).notes[0]


def test_missing_hydrogens_and_waters_are_named(tmp_path):
    lines = [line for line in DIPEPTIDE.read_text().splitlines() if line.startswith(("ATOM", "HETATM"))]
    bare, wet = tmp_path / "bare.pdb", tmp_path / "wet.pdb"
    bare.write_text("\n".join(line for line in lines if line[76:78].strip() != "H"))
    wet.write_text(
        "\n".join([*lines, "HETATM   99  O   HOH B   9      10.000  10.000  10.000  1.00  0.00           O"])
    )
    (tmp_path / "system.xml").write_text(openmm.XmlSerializer.serialize(read([DIPEPTIDE], forcefield=AMBER14).system))
    for file, message in ((bare, "has no hydrogens"), (wet, "holds water")):
        with pytest.raises(FalconError, match=message):
            read([file], forcefield=AMBER14)
        with pytest.raises(FalconError, match=message):
            read([file, tmp_path / "system.xml"])


def test_gromacs_elements_follow_the_masses_where_names_mislead(tmp_path):
    top, gro = peroxide.write(tmp_path, "gromacs")
    top.write_text(top.read_text().replace("PER O1", "PER NAB"))
    assert [atom.element.symbol for atom in read([top, gro]).topology.atoms()] == ["H", "O", "O", "H"]


@pytest.mark.parametrize(
    ("suffixes", "options", "message"),
    [
        ("pdb", {}, "needs a force field"),
        ("pdb", {"forcefield": ["amber00.xml"]}, "amber00.xml"),
        ("pdb", {"forcefield": AMBER14}, "does not fit"),
        ("gro", {}, "No System can be made"),
        ("psf crd", {}, "needs its parameter files"),
        ("prmtop top gro", {}, "each give the System"),
        ("prmtop inpcrd pdb", {}, "each give coordinates"),
        ("prmtop inpcrd", {"forcefield": AMBER14}, "would be ignored"),
        ("itp", {}, "Cannot tell the format"),
        ("sdf", {}, "There is no file"),
    ],
)
def test_files_that_make_no_system_are_refused(suffixes, options, message):
    with pytest.raises(FalconError, match=message):
        read([peroxide.FOLDER / f"peroxide.{suffix}" for suffix in suffixes.split()], **options)


@pytest.mark.parametrize("form", peroxide.FORMATS)
def test_a_file_that_is_cut_short_is_named(form, tmp_path):
    for index in range(2):
        for length in (0, 15):
            files = peroxide.write(tmp_path, form)
            files[index].write_text(files[index].read_text()[:length])
            with pytest.raises(FalconError, match=files[index].name):
                read(files)


def test_a_structure_with_no_atoms_and_a_charmm_file_of_no_known_kind_are_explained(tmp_path):
    (tmp_path / "a.pdb").write_text("REMARK nothing\nEND\n")
    with pytest.raises(FalconError, match=r"a\.pdb.*a part is missing"):
        read([tmp_path / "a.pdb"], forcefield=AMBER14)
    psf, crd, prm = peroxide.write(tmp_path, "charmm")
    with pytest.raises(FalconError, match=r"mine\.inp.*End it in"):
        read([psf, crd, prm.rename(tmp_path / "mine.inp")])
    named = (tmp_path / "mine.inp").rename(tmp_path / "PAR_mine.inp")
    assert start_energy([psf, crd, named]) == pytest.approx(peroxide.start_energy(), abs=1e-3)


def test_included_files_are_found_and_recorded(tmp_path):
    files = peroxide.write(tmp_path / "molecule", "gromacs")
    included = (tmp_path / "molecule" / "peroxide.itp").rename(tmp_path / "peroxide.itp")
    with pytest.raises(FalconError, match="--gromacs-include"):
        read(files)
    assert included in read(files, gromacs_include=str(tmp_path)).files


def test_a_folders_molecules_are_subfolders_or_files_of_one_name(tmp_path):
    expected = {"a.1": peroxide.write(tmp_path, "amber", "a.1"), "b": peroxide.write(tmp_path / "b", "gromacs")}
    peroxide.write(tmp_path / "results", "system")
    for stray in ("notes.txt", "._a.1.prmtop", "shared.prm", "all.sdf"):
        (tmp_path / stray).write_text("no molecule")
    assert find_molecules(tmp_path, {tmp_path / "results"}) == {name: sorted(each) for name, each in expected.items()}
