import io
import math

import matplotlib
import mdtraj
import numpy as np
import pytest
from exact import KT
from matplotlib.figure import Figure
from molecules import peptide
from rotamers import rotamers
from scipy.stats import norm
from synthetic_ensembles import ensemble_of, gaussian, populations, x_of

from openmmfalcon import FalconError, plots


@pytest.fixture(scope="module")
def tripeptide():
    """φ is −80° in the first residue and 60° in the second, and ψ is 150° in both."""
    molecule = peptide("ACE ALA VAL NME")
    frame = mdtraj.Trajectory(molecule[2], mdtraj.Topology.from_openmm(molecule[1]))
    phi, psi = (list(map(tuple, find(frame)[0].tolist())) for find in (mdtraj.compute_phi, mdtraj.compute_psi))
    ensemble = rotamers(molecule, {phi[0]: {-80: 1}, phi[1]: {60: 1}, psi[0]: {150: 1}, psi[1]: {150: 1}}, n=3000)
    return ensemble, phi, psi


def lowest_bin(ax):
    mesh = ax.collections[0]
    row, column = np.unravel_index(mesh.get_array().argmin(), mesh.get_array().shape)
    return mesh.get_coordinates()[row : row + 2, column : column + 2].mean((0, 1)).tolist()


def test_ramachandran_has_a_panel_for_each_residue(tripeptide):
    ensemble, phi, psi = tripeptide
    assert plots.backbone(ensemble) == {"ALA2": (phi[0], psi[0]), "VAL3": (phi[1], psi[1])}
    first, second, _ = plots.ramachandran(ensemble, bins=36).figure.axes
    assert (first.get_title(), first.get_xlabel(), second.get_ylabel()) == ("ALA2", "φ (°)", "ψ (°)")
    assert lowest_bin(first) == pytest.approx([-80, 150], abs=6)
    assert lowest_bin(second) == pytest.approx([60, 150], abs=6)
    ax = Figure().subplots()
    assert plots.ramachandran(ensemble, "VAL3", ax=ax) is ax
    for options in ({"ax": ax}, {"residue": "GLY9"}):
        with pytest.raises(FalconError, match="'ALA2', 'VAL3'"):
            plots.ramachandran(ensemble, **options)
    with pytest.raises(FalconError, match="No residue"):
        plots.ramachandran(rotamers("CCCC", {}, n=100))


def test_a_curve_has_gaps_where_bins_are_unsupported():
    ensemble = gaussian(np.random.default_rng(0), 2000)
    surface = ensemble.free_energy_surface(x_of(ensemble), bins=20, range=(-5, 5))
    x, y = surface.plot().lines[0].get_data()
    assert np.isnan(y).tolist() == (~surface.supported).tolist() and np.isnan(y[[0, -1]]).all()
    assert y[abs(x) < 2] == pytest.approx(KT * x[abs(x) < 2] ** 2 / 2, abs=1)


def test_a_map_shows_values_or_errors_with_x_across():
    ensemble = gaussian(np.random.default_rng(0), 5000)
    y = np.random.default_rng(1).uniform(size=5000)
    surface = ensemble.free_energy_surface(x_of(ensemble), y, bins=(8, 3), range=[(-4, 4), (0, 1)])
    for show in ("value", "error"):
        drawn = surface.plot(show=show).collections[0].get_array()
        np.testing.assert_array_equal(drawn.filled(np.nan), getattr(surface, show)._value.T)


def test_the_energy_histogram_shows_both_densities_despite_clashes():
    rng = np.random.default_rng(0)
    x = rng.normal(1, 1.3, 100_000)
    log_weights = norm.logpdf(x) - norm.logpdf(x, 1, 1.3)
    x[:5000], log_weights[:5000] = np.repeat([1e9, np.nan], 2500), -np.inf
    ax = plots.energy_histogram(ensemble_of(x, log_weights), bins=30)
    proposal, edges, _ = ax.patches[0].get_data()
    assert proposal == pytest.approx(0.95 * np.diff(norm.cdf(edges, 1, 1.3)) / np.diff(edges), abs=0.015)
    centres, density = ax.lines[0].get_data()
    assert density[3:-3] == pytest.approx(norm.pdf(centres[3:-3]), abs=0.02)
    assert [text.get_text() for text in ax.get_legend().texts] == ["proposal (5% off the scale)", "reweighted"]


def test_convergence_follows_the_first_draws():
    ensemble = gaussian(np.random.default_rng(0), 5000, mean=0.5)
    x, weights = x_of(ensemble), np.exp(ensemble.log_weights)
    draws, values = plots.convergence(ensemble).lines[1].get_data()
    assert draws[-1] == 5000
    assert values == pytest.approx([-KT * math.log(weights[: int(n)].mean()) for n in draws])
    draws, values = plots.convergence(ensemble, x > 2.2).lines[1].get_data()
    assert np.isnan(values[0])
    assert values[-3] == pytest.approx(np.average(x[: int(draws[-3])] > 2.2, weights=weights[: int(draws[-3])]))


def test_convergence_copies_no_positions():
    ensemble, shared = gaussian(np.random.default_rng(0), 1000), []

    def estimate(part):
        shared.append(np.shares_memory(part.positions._value, ensemble.positions._value))
        return part.free_energy()

    plots.convergence(ensemble, estimate)
    assert len(shared) > 10 and all(shared)


def test_convergence_never_splits_a_population():
    ensemble = populations(np.random.default_rng(0), 32, 70)
    draws, _ = plots.convergence(ensemble, lambda part: part.average(x_of(part))).lines[1].get_data()
    assert len(draws) > 10 and not (draws % 70).any()
    with pytest.raises(FalconError, match="parent"):
        plots.convergence(ensemble.resample(100))
    with pytest.raises(FalconError, match="one number"):
        plots.convergence(ensemble, ensemble.positions[:, 1])


def test_names_stay_text_and_no_global_state_changes(tripeptide, monkeypatch):
    ensemble, settings = tripeptide[0], matplotlib.rcParams.copy()
    monkeypatch.setattr(list(ensemble.topology.residues())[1], "name", r"$\nonsense$")
    for ax in (plots.ramachandran(ensemble), plots.convergence(ensemble, label=r"$\nonsense$")):
        ax.figure.savefig(io.BytesIO(), dpi=30)
    assert dict.items(matplotlib.rcParams) == dict.items(settings)
    assert ax.figure.canvas.manager is None
