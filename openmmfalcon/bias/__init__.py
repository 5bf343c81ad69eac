"""A bias on a few torsions, for the user's own MD."""
