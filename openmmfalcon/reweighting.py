"""Carries an ensemble over to another target: by new weights where they will do, and otherwise by an SMC bridge."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from openmmfalcon import arguments
from openmmfalcon.contents import Contents, Source
from openmmfalcon.errors import FalconError, UnreliableEstimateError
from openmmfalcon.inference.diagnostics import HEAVY_WEIGHTS
from openmmfalcon.inference.estimators import Estimator
from openmmfalcon.new_target import NewTarget
from openmmfalcon.progress import Progress
from openmmfalcon.reweighting_attempts import FEWEST_PARTICLES, Attempt, Attempts, NoBridgeError

_FEWEST_CALLS = 200
# New weights will do if they keep this share of the ESS, or about as many effective draws as a bridge would give Z.
_LEAST_KEPT_ESS = 0.1
_REMEDY = "Or sample the new target with its own FalconSampler: its free_energy() compares with this ensemble's."


@torch.inference_mode(False)
def reweighted(
    old: Contents, system: Any, temperature: Any, refine: Any, calls: Any, bridge_size: Any, rng: np.random.Generator
) -> Contents:
    """See `Ensemble.reweight`."""
    arguments.check_choice(refine, "refine", ("auto", True, False))
    refine = refine if refine == "auto" else bool(refine)
    calls = math.inf if calls is None else arguments.whole_number(calls, "max_energy_calls", _FEWEST_CALLS)
    bridge_size = arguments.whole_number(bridge_size, "bridge_size", FEWEST_PARTICLES)
    if old.parent:
        raise FalconError(
            "A resampled ensemble has lost the weights that its free energy rests on. Reweight first, then resample. "
            "To score fewer draws, pass max_energy_calls."
        )
    if old.provenance is None:
        raise FalconError("This ensemble does not know its System. Reweight one from FalconSampler.sample.")
    arguments.check_fits_in_memory(2 * bridge_size, old.draws.positions.shape[1])
    old.estimator().require_sound_weights()
    new = NewTarget(old, old.provenance, system, temperature)
    with Progress("Reweighting") as progress:
        attempt = _best(Attempts(old, old.provenance, new, calls, rng, progress), refine, bridge_size)
    missed = max(attempt.missed, old.model.coverage or 0.0, old.model.unseen_share(len(old.draws)))
    return replace(
        old,
        draws=attempt.draws,
        temperature=new.snapshot.temperature,
        origin=new.origin,
        model=replace(old.model, heavy_shares=[missed] * len(HEAVY_WEIGHTS), reweighted=attempt.method),
        provenance=new.provenance,
        source=Source(old.origin, old.temperature, attempt.before.log_weights, attempt.before.signs),
    )


def _best(attempts: Attempts, refine: Any, bridge_size: int) -> Attempt:
    """The first attempt that is good, or else the best that can be trusted."""
    least_of_a_bridge = attempts.calls_of_a_small_bridge
    may_bridge = refine is not False and attempts.has_old_system and attempts.calls_left > 1.5 * least_of_a_bridge
    direct = None
    if refine is not True:
        direct = attempts.direct(attempts.calls_left / (5 if may_bridge else 1))
        enough = min(_LEAST_KEPT_ESS * Estimator(direct.before).ess, bridge_size / 4)
        if not direct.problem and direct.ess >= enough:
            return direct
    sound = [direct] if direct and not direct.problem else []
    if refine is False:
        obstacle = "Leave out refine=False to bridge the gap."
    elif not attempts.has_old_system:
        obstacle = "A bridge needs the ensemble's own System, whose code its file lacks or has changed since."
    elif not may_bridge:
        obstacle = f"A bridge needs a max_energy_calls of about {round(3 * least_of_a_bridge, -3):,} or more."
    else:
        try:
            bridged = attempts.bridged(bridge_size)
        except NoBridgeError as error:
            obstacle = str(error)
        else:
            # What has stopped the bridge may be a basin that the direct weights lack as well.
            if bridged.problem:
                raise UnreliableEstimateError(f"{bridged.problem} Try a larger bridge_size. {_REMEDY}")
            return min([bridged, *sound], key=lambda attempt: Estimator(attempt.draws).free_energy()[1])
    if not sound:
        raise UnreliableEstimateError(" ".join(filter(None, [direct and direct.problem, obstacle, _REMEDY])))
    return sound[0]
