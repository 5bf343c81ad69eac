#!/usr/bin/env bash
# From a PDB file to an ensemble, frames, plots and a summary, in ./dipeptide. Arguments are further options.
structures="$(dirname "${BASH_SOURCE[0]}")/structures"

openmmfalcon sample "$structures/alanine_dipeptide.pdb" \
    --forcefield amber99sbildn.xml amber99_obc.xml \
    --temperature 300 \
    --output dipeptide \
    "$@"
