#!/usr/bin/env bash
# Sets up, then runs the GPU tests and benchmarks, and fails if there is no GPU. Arguments go to benchmarks/gpu.py.
# With --installed first, it installs nothing and uses the `python` on the PATH.
set -euo pipefail
if ! nvidia-smi --list-gpus; then
    echo "There is no NVIDIA GPU with a working driver here." >&2
    exit 1
fi
if [ "${1:-}" = --installed ]; then
    shift
    cd "$(dirname "$0")/.."
else
    source "$(dirname "$0")/setup.sh"
    # The torch that setup.sh takes from PyPI is built for CUDA 13.
    python -m pip install --quiet "openmm[cuda13]"
fi

# Without either of these the tests would be skipped, which would look like success.
python - <<'PYTHON'
import sys
import openmm
import torch

if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} cannot use the GPU. Install a CUDA build that this driver supports.")
try:
    openmm.Platform.getPlatformByName("CUDA")
except openmm.OpenMMException:
    sys.exit("\n".join(["OpenMM has no CUDA platform.", *openmm.Platform.getPluginLoadFailures()]))
PYTHON

status=0
python -m pytest tests/test_energy_*.py tests/test_gpu.py || status=1
python benchmarks/gpu.py "$@" || status=1
exit $status
