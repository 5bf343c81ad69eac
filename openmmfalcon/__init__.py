"""A Boltzmann generator for OpenMM."""

from openmmfalcon.batched_energy import BatchedEnergy
from openmmfalcon.ensemble import Ensemble, Estimate
from openmmfalcon.errors import FalconError, UnreliableEstimateError
from openmmfalcon.sampler import FalconSampler

__all__ = ["BatchedEnergy", "Ensemble", "Estimate", "FalconError", "FalconSampler", "UnreliableEstimateError"]
