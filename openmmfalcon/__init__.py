"""A Boltzmann generator for OpenMM."""
