#!/usr/bin/env bash
# Sets up, then runs the tests. Arguments go to pytest.
source "$(dirname "$0")/setup.sh"
# Two processes of one thread each finish sooner than one of two.
OMP_NUM_THREADS=1 python -m pytest --numprocesses=2 --dist=loadfile "$@"
