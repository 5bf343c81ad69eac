"""Files: the container, models and their cache, TorchScript exports and trajectories."""
