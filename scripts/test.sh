#!/usr/bin/env bash
# Installs rlmath and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
exec .venv/bin/pytest "$@"
