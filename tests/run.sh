#!/usr/bin/env bash
# Usage: bash tests/run.sh [pytest arguments]
set -euo pipefail
MM_RL_DEV=True
source "$(dirname "$0")/../tools/cann.sh"
source "$(dirname "$0")/../tools/environment.sh"
cd "$ROOT"
exec "$PYTHON" -m pytest "$@"
