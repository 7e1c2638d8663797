#!/usr/bin/env bash
# Installs rlmath and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
# The tests' models are tiny, so processes help and threads do not.
OMP_NUM_THREADS=1 exec .venv/bin/pytest -n auto --maxprocesses 4 --dist worksteal "$@"
