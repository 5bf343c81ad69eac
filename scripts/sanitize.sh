#!/usr/bin/env bash
# Builds the extension in a temporary folder with GCC's AddressSanitizer and UndefinedBehaviorSanitizer, and runs its
# tests on that build. Needs Linux, and the .venv that the other scripts make. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source .venv/bin/activate
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

bash scripts/copy_source.sh "$work/source"
CXX=g++ CMAKE_BUILD_TYPE=None \
    CXXFLAGS="-g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS" \
    python -m pip install --quiet --no-deps --no-compile --target "$work/site" "$work/source"

# Python itself is not instrumented, so the runtime must be loaded first, with the library whose exceptions it
# intercepts. Python and torch leave memory allocated at exit, which would count as leaks.
runtime="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
LD_PRELOAD=$runtime ASAN_OPTIONS=detect_leaks=0 PYTHONPATH="$work/site" OMP_NUM_THREADS=1 python -P - "$@" <<'PYTHON'
import os
import sys

import pytest

from openmmfalcon.energy import _native

assert _native.__file__.startswith(os.environ["PYTHONPATH"]), f"{_native.__file__} is not the sanitized build"
tests = [f"tests/test_{name}.py" for name in ("energy_expressions", "energy_forces", "energy_scorer", "machine")]
# A report goes to the file descriptor just before the process ends, so pytest must not capture that.
sys.exit(pytest.main([*tests, "-k", "not simulated and not cuda", "--capture=sys", *sys.argv[1:]]))
PYTHON
