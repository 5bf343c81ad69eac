"""The default Cartesian model on molecules of three to five atoms, beside the internal model."""

import argparse
import sys
import time
from pathlib import Path

from openmmfalcon import FalconError, FalconSampler

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from molecules import chain, generic

MOLECULES = {
    "H2S": lambda: generic("hydrogen_sulfide"),
    "beads": lambda: chain(4),
    "CHFClBr": lambda: generic("C(F)(Cl)Br"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MOLECULES), help=" ".join(MOLECULES))
    parser.add_argument("-n", type=int, default=20_000)
    parser.add_argument("--cache", action="store_true", help="keep and reuse the models")
    options = parser.parse_args()
    for name in options.names:
        system, topology, positions = MOLECULES[name]()
        for architecture in ("internal", "cartesian"):
            started = time.process_time()
            sampler = FalconSampler(
                system, positions, topology=topology, architecture=architecture, seed=0, cache=options.cache
            )
            try:
                sampler.sample(1, refine=False)
                trained = time.process_time()
                ensemble = sampler.sample(options.n, refine=False)
                print(
                    f"{name}, {architecture}: ready in {trained - started:.0f} s of processor time, "
                    f"{(time.process_time() - trained) / options.n * 1e6:.0f} µs a draw, "
                    f"{ensemble.diagnostics.steps} steps, ESS {ensemble.ess_fraction:.2f}, "
                    f"round trip {ensemble.diagnostics.round_trip_error:.2g}"
                )
                print(f"    F = {ensemble.free_energy()}", flush=True)
            except FalconError as refusal:
                print(f"{name}, {architecture}: {refusal}", flush=True)


if __name__ == "__main__":
    main()
