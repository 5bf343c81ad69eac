"""Squeezes and skews normal noise along a few directions, as contacts between distant atoms do.

A contact is a wall: it narrows the distribution on one side only. A Gaussian of the same width would be too narrow
on the other side, and give the weights a heavy tail. So along each unit direction, the component t becomes s by

    t = α s + γ (√(s² + b²) − b),    |γ| < α,

a hyperbola with the slopes α ± γ, which is inverted in closed form.
"""

import torch
from torch import Tensor


def shape_walls(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Unit directions (R, n, B) and their α, γ and b (R, 3, B), from a network's outputs (R, n + 3, B)."""
    directions, numbers = outputs.split([outputs.shape[1] - 3, 3], 1)
    squared = directions.square().sum(1, keepdim=True)
    # The slopes go to 1 as a direction vanishes, so a wall can fade out smoothly.
    rising, falling = (numbers[:, :2].tanh() * (2 * squared / (1 + squared))).exp().unbind(1)
    curves = torch.stack([(rising + falling) / 2, (rising - falling) / 2, 2 * numbers[:, 2].tanh().exp()], 1)
    return directions * squared.clamp_min(1e-30).rsqrt(), curves


def squeeze(noise: Tensor, directions: Tensor, curves: Tensor) -> tuple[Tensor, Tensor]:
    """Apply the walls to noise (n, B). Also returns how much they raise the log density (B,)."""
    log_density = torch.zeros_like(noise[0])
    for direction, curve in zip(directions.unbind(), curves.unbind()):  # noqa: B905 (TorchScript has no `strict`)
        alpha, gamma, b = curve.unbind()
        t = (direction * noise).sum(0)
        shifted, product = t + gamma * b, alpha.square() - gamma.square()
        s = (alpha * shifted - gamma * (shifted.square() + product * b.square()).sqrt()) / product
        noise = noise.addcmul(direction, s - t)
        log_density = log_density + (alpha + gamma * s / s.hypot(b)).log()
    return noise, log_density


def release(values: Tensor, directions: Tensor, curves: Tensor) -> tuple[Tensor, Tensor]:
    """Undo `squeeze`, and return the same change in log density."""
    log_density = torch.zeros_like(values[0])
    for direction, curve in zip(directions.unbind()[::-1], curves.unbind()[::-1], strict=True):
        alpha, gamma, b = curve.unbind()
        s = (direction * values).sum(0)
        radius = s.hypot(b)
        values = values.addcmul(direction, (alpha - 1) * s + gamma * (radius - b))
        log_density = log_density + (alpha + gamma * s / radius).log()
    return values, log_density
