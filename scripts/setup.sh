# Sourced by the other scripts: makes .venv in the checkout, builds the package into it, and activates it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate
python -m pip install --quiet torch==2.13.0 --editable ".[dev]"
