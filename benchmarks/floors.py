"""Each stage of a draw against its arithmetic floor, in processor microseconds a draw on one core.

The floor charges a matrix product its multiply-adds, and every other operation one instruction for each number that
it reads or writes, whichever are more, even if it is a sine or a division. Copies, waiting and Python are free.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch
from alanines import NAMES_HELP, Peptide
from energies import microseconds
from tables import print_table
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from openmmfalcon.energy.assembler import Program
from openmmfalcon.energy.kernels import Kernels
from openmmfalcon.energy.lowering import may_have_kernel
from openmmfalcon.inference.target import Target
from openmmfalcon.inference.workers import Workers

_MOVES = ("cat", "clone", "copy", "empty", "fill", "gather", "index", "new", "ones", "repeat", "stack", "take", "zero")


class TorchCounter(TorchDispatchMode):
    instructions = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket in flop_registry:
            self.instructions += flop_registry[function.overloadpacket](*args, out_val=result) // 2
        elif not (function.is_view or function.__name__.lstrip("_").startswith(_MOVES)):
            sizes = [each.numel() for each in tree_leaves((args, result)) if isinstance(each, Tensor)]
            self.instructions += max(sizes, default=0)
        return result


class KernelCounter(Kernels):
    def instructions(self) -> int:
        programs = [program for energies, _ in self._programs.values() for program in energies]
        return sum(len(program.instructions) * len(program.slots) for program in programs)

    def _load(self, program: Program) -> Program:
        return program


def stages(target: Target, times: Tensor) -> Iterator[tuple[str, Callable[[], Any]]]:
    model = target.proposal
    soft, stiff = torch.randn(model.n_noise, model.batch_on_cpu).split([model.n_soft, model.n_stiff])
    points = model.flow.space.wrap(soft.T)
    torsions, _ = model.warped(points)
    whitened, _ = model.stiff(stiff, model.stiff.condition(torsions))
    positions, _ = model.conformations(torsions, whitened)
    yield "flow map", lambda: model.flow(points, times)
    yield "warp", lambda: model.warped(points)
    yield "stiff stage", lambda: model.stiff(stiff, model.stiff.condition(torsions))
    yield "placing atoms", lambda: model.conformations(torsions, whitened)
    yield "energy", lambda: target.scorer.energies(positions, threads=1)


@torch.no_grad()
def row(name: str, peak: float) -> dict[str, str]:
    """An untrained model does the same work as a trained one."""
    peptide = Peptide.named(name)
    sampler, cells = peptide.sampler(cache=False), {"peptide": name}
    target, system = sampler._target(), peptide.system
    size = target.proposal.batch_on_cpu
    kernels = KernelCounter(system, [i for i, force in enumerate(system.getForces()) if may_have_kernel(force)], {})
    for stage, run in stages(target, sampler._model.times()):
        run()
        with TorchCounter() as counter:
            run()
        instructions = kernels.instructions() if stage == "energy" else counter.instructions / size
        with torch.inference_mode():
            measured = microseconds(lambda _, run=run: run(), range(size))
        cells[stage] = f"{measured:.2f} / {instructions / peak / 1e3:.2f}"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["ace_ala_nme", "ace_ala3_nme", "ala6"], help=NAMES_HELP)
    parser.add_argument("--peak", type=float, required=True, help="the core's float32 multiply-adds in a nanosecond")
    options = parser.parse_args()
    with Workers(1) as workers:
        rows = workers.map(lambda name: row(name, options.peak), options.names)
    print_table(list(rows[0]), [cells.values() for cells in rows])


if __name__ == "__main__":
    main()
