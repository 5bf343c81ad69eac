"""Batched energies and forces: vector kernels, with the Context as the authority."""
