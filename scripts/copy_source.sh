#!/usr/bin/env bash
# Copies what pip needs into a new folder. Building from there leaves the checkout's extension and build folder alone.
set -euo pipefail
mkdir "$1"
tar --create --directory "$(dirname "$0")/.." --exclude='*.so' --exclude=__pycache__ \
    CMakeLists.txt LICENSE README.md pyproject.toml setup.py cpp openmmfalcon | tar --extract --directory "$1"
