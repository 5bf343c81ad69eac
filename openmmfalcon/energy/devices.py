"""Which torch device the work runs on."""

from typing import Any

import torch

from openmmfalcon.energy.contexts import Platform
from openmmfalcon.errors import FalconError

CPU = torch.device("cpu")


def resolve_device(device: Any, platform: Platform | None) -> tuple[torch.device, str | None]:
    """The CPU or a numbered CUDA device, and a note for the user if a CUDA Context could not be followed.

    `device` is the user's argument, and `platform` that of their Context. None means a CUDA Context's own GPU, and
    otherwise the CPU. A plain "cuda" means that same GPU, and otherwise torch's current one.
    """
    # A Context that spans several GPUs lists them with commas or spaces.
    listed = platform[1].get("DeviceIndex", "") if platform and platform[0] == "CUDA" else ""
    of_context = next(map(int, listed.replace(",", " ").split()), None)
    if device is None and of_context is None:
        return CPU, None
    named = _parse("cuda" if device is None else device)
    if named.type == "cpu":
        return CPU, None
    index = of_context if named.index is None else named.index
    obstacle = _obstacle(index)
    if obstacle is None:
        return torch.device("cuda", torch.cuda.current_device() if index is None else index), None
    if device is None:
        return CPU, f"The Context is on a GPU, but {obstacle}. Only OpenMM will use the GPU."
    raise FalconError(f'device="{named}" cannot be used: {obstacle}. Put that right, or pass device="cpu".')


def _parse(device: Any) -> torch.device:
    refusal = f'device must be None, "cpu", "cuda" or a numbered GPU such as "cuda:1", not {device!r}.'
    try:
        named = torch.device(device) if isinstance(device, str) else device
    except RuntimeError:
        raise FalconError(refusal) from None
    if not isinstance(named, torch.device) or named.type not in ("cpu", "cuda"):
        raise FalconError(refusal)
    return named


def _obstacle(index: int | None) -> str | None:
    """Why torch cannot compute on this GPU, if it cannot."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA (pytorch.org has builds with it)"
    if not torch.cuda.is_available():
        return f"torch finds no GPU with a driver for CUDA {torch.version.cuda} (see nvidia-smi)"
    count = torch.cuda.device_count()
    if index is not None and not 0 <= index < count:
        return f"torch finds only {', '.join(f'cuda:{i}' for i in range(count))}"
    try:
        # A build of torch lists even the GPUs that it has no code for.
        torch.ones(1, device=torch.device("cuda" if index is None else f"cuda:{index}")).sum().item()
    except RuntimeError as error:
        return f"torch fails on that GPU ({str(error).splitlines()[0]})"
    return None
