#!/usr/bin/env bash
# Usage: bash tests/run.sh [pytest arguments]
set -euo pipefail
MM_RL_DEV=True
source "$(dirname "$0")/../tools/cann.sh"
source "$(dirname "$0")/../tools/environment.sh"
cd "$ROOT"
# The tests start hundreds of interpreters, and each would compile mm_rl again.
unset PYTHONDONTWRITEBYTECODE
# `-n 0` runs them in this process, as `-s` and `--pdb` need.
exec "$PYTHON" -m pytest -n auto --dist loadgroup --no-loadscope-reorder "$@"
