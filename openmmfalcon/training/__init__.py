"""Training from energies alone."""
