"""Weights, estimators, diagnostics and Monte Carlo."""
