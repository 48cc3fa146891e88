#!/usr/bin/env bash
# Usage: bash tools/check_install.sh [wheel] [git] [offline]
# Installs the committed tree as a user would, in new environments outside the checkout, and trains the demo for
# two iterations in each. Needs a network, git, unshare, ip and 20 GB under TMPDIR; removes what it made.
set -euo pipefail
ROOT=$(cd "$(dirname "$0")/.." && pwd)
WORK=$(mktemp -d)
trap 'rm -rf "$WORK"' EXIT
cd "$WORK"
unset PYTHONPATH VIRTUAL_ENV
BASE=$(python3 -c 'import sys; print(sys._base_executable)')
# Without the active environment's programs.
export PATH=/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin
git clone --quiet "$ROOT" clone

demo() {
    "$1/bin/mm-rl" demo megatron_training.train_iters=2 "actor_config.save=$1/run"
    test -s "$1/run/hf/model.safetensors"
}

# `mm-rl setup` takes uv where there is one. The offline route covers pip.
online() {
    "$BASE" -m venv online
    online/bin/pip install --quiet uv "$1"
    online/bin/mm-rl setup
    demo online
    rm -rf online
}

route_wheel() {
    "$BASE" -m pip wheel --quiet --no-deps --wheel-dir dist ./clone
    online dist/mm_rl-*.whl
}

route_git() { online "git+file://$WORK/clone"; }

without_network() {
    ip link set lo up
    test "$(ip -brief link show up | cut -d' ' -f1)" = lo
    # Neither a cache nor a folder of wheels that pip is configured with may help.
    unset "${!PIP_@}"
    export PIP_CONFIG_FILE=/dev/null PIP_NO_CACHE_DIR=1 HOME=$PWD/home
    mkdir "$HOME"
    "$1" -m venv offline
    offline/bin/pip install --quiet --no-index --find-links wheels wheels/mm_rl-*.whl
    offline/bin/mm-rl setup --offline wheels
    demo offline
}

route_offline() {
    "$BASE" -m venv downloader
    downloader/bin/pip install --quiet ./clone
    downloader/bin/mm-rl setup --download wheels
    du -sh wheels
    unshare --map-root-user --net bash -euo pipefail -c "$(declare -f demo without_network); without_network '$BASE'"
    rm -rf downloader wheels offline
}

[ $# -gt 0 ] || set -- wheel git offline
for route in "$@"; do
    started=$SECONDS
    "route_$route"
    echo "PASSED $route at $(git -C clone rev-parse --short HEAD) in $((SECONDS - started)) s"
done
