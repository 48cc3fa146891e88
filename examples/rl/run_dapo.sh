#!/usr/bin/env bash
# Usage: bash examples/rl/run_dapo.sh [CONFIG] [a.b=c ...]
# Trains CONFIG, or runs the demo. On several machines, run it on each with NNODES, NODE_RANK and
# MASTER_ADDR set; to use a running Ray cluster, set RAY_ADDRESS. See docs/clusters.md.
set -euo pipefail
source "$(dirname "$0")/../../tools/cann.sh"
source "$(dirname "$0")/../../tools/environment.sh"

if [ $# -eq 0 ] || [[ ! -f "$1" && ("$1" == *=* || "$1" == -*) ]]; then
    exec "$PYTHON" -m mm_rl demo "$@"
fi
exec "$PYTHON" -m mm_rl train "$@"
