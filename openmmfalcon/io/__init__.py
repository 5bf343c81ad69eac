"""Model files and the model cache."""
