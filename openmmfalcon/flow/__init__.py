"""Flow maps in pure torch: spaces, networks, losses, time grids and jumps."""
