#!/usr/bin/env bash
# Sets up, then samples alanine dipeptide.
source "$(dirname "$0")/setup.sh"
python examples/alanine_dipeptide.py
