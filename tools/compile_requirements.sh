#!/usr/bin/env bash
# Usage: bash tools/compile_requirements.sh [cpu|cuda|ascend|dev ...] [uv options, such as --upgrade-package ray]
# Compiles the pinned, hashed lists from their .in files. Pins that still fit stay as they are. Needs uv.
set -euo pipefail
cd "$(dirname "$0")/../mm_rl/platform/requirements"

lists=()
while [ $# -gt 0 ] && [[ "$1" != -* ]]; do
    lists+=("$1")
    shift
done
# dev is bound by cpu, so it comes after it.
[ ${#lists[@]} -gt 0 ] || lists=(cpu cuda ascend dev)

for list in "${lists[@]}"; do
    options=(--python-version 3.11 --python-platform x86_64-manylinux_2_35 --generate-hashes --no-header --no-annotate)
    if [ -f "$list-overrides.in" ]; then
        options+=(--override "$list-overrides.in")
    fi
    uv pip compile --quiet "$list.in" "${options[@]}" "$@" -o "$list.txt"
done
