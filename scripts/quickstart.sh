#!/usr/bin/env bash
# Installs rlmath and trains the quickstart recipe. Arguments are overrides, such as seed=1.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec .venv/bin/rlmath train quickstart "$@"
