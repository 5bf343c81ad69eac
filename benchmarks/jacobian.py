"""Samples with likelihoods from the paper's DiT: our Jacobian against `vmap` over `jacfwd` and `jacrev`.

All three run the same network through the same jump loop, in one run, and each is timed at its best batch size.
"""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from openmmfalcon.flow.dit import DiT
from openmmfalcon.flow.grids import time_grid
from openmmfalcon.flow.jumps import FlowMap
from openmmfalcon.flow.spaces import Euclidean
from openmmfalcon.inference.workers import Workers
from openmmfalcon.model.cartesian import CartesianDesign


class Autodiff(nn.Module):
    """A network whose Jacobian comes from `vmap` over `transform`."""

    def __init__(self, network: DiT, transform: Callable) -> None:
        super().__init__()
        self.network, self.transform = network, transform

    def with_jacobian(self, x: Tensor, s: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        def twice(point: Tensor) -> tuple[Tensor, Tensor]:
            u = self.network(point[None], s, t)[0]
            return u, u

        jacobian, u = torch.func.vmap(self.transform(twice, has_aux=True))(x)
        return u, jacobian


def random_network(atoms: int, generator: torch.Generator) -> DiT:
    """The paper's sizes, with every gate open. The time does not depend on the weights."""
    sizes = CartesianDesign
    network = DiT(atoms, sizes.width, sizes.blocks, sizes.heads, sizes.conditioning, generator).requires_grad_(False)
    for parameter in network.parameters():
        parameter += 0.02 * torch.randn(parameter.shape, generator=generator)
    return network


@torch.no_grad()
def rate(flow_map: FlowMap, z: Tensor, times: Tensor, repeats: int) -> float:
    """Samples a second, at best: of processor time on a CPU, and of the wall clock on a GPU."""
    clock = time.process_time if z.is_cpu else time.perf_counter
    flow_map(z, times[:2])[1].sum().item()
    seconds = []
    for _ in range(repeats):
        started = clock()
        flow_map(z, times)[1].sum().item()
        seconds.append(clock() - started)
    return len(z) / min(seconds)


@torch.no_grad()
def compare(atoms: int, steps: int, batches: list[int], repeats: int, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    network, space = random_network(atoms, generator).to(device), Euclidean(3 * atoms - 3)
    z, times = space.sample(max(batches), generator).to(device), time_grid(steps, "edm").to(device)
    maps = {
        "ours": FlowMap(space, network),
        "vmap(jacfwd)": FlowMap(space, Autodiff(network, torch.func.jacfwd)),
        "vmap(jacrev)": FlowMap(space, Autodiff(network, torch.func.jacrev)),
    }
    print(f"{atoms} atoms, {steps} steps, {sum(each.numel() for each in network.parameters()):,} parameters, {device}")
    best = {}
    for name, flow_map in maps.items():
        best[name], batch = max((rate(flow_map, z[:batch], times, repeats), batch) for batch in batches)
        print(f"    {name:<13}{best[name]:9.3g} samples/s at batch {batch}", flush=True)
    ours, theirs = (maps[name](z[: min(batches)], times)[1] for name in ("ours", "vmap(jacrev)"))
    speed_up = best.pop("ours") / max(best.values())
    print(f"    {speed_up:.1f} times the faster of the two; ln |det J| differs by {(ours - theirs).abs().max():.1g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--atoms", type=int, default=22)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batches", type=int, nargs="+", help="default: 1 3 6 12 on a CPU, 16 64 256 on a GPU")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    batches = options.batches or ([1, 3, 6, 12] if options.device.type == "cpu" else [16, 64, 256])
    # One core, with the memory settings that sampling has.
    with Workers(1) as workers:
        workers.run(lambda: compare(options.atoms, options.steps, batches, options.repeats, options.device))


if __name__ == "__main__":
    main()
