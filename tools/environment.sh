# Sourced by the launch scripts. Sets PYTHON to an interpreter that has the stack:
# the active one if it does, else that of .venv, which is built when needed.
# Set MM_RL_DEV=True first to ask for the test and lint tools too.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}"

has_stack() {
    "$1" -c "from mm_rl.platform import stack; exit(bool(stack.missing_modules(${MM_RL_DEV:-False})))" 2>/dev/null
}

build_venv() {
    local venv="$ROOT/.venv" base
    if [ ! -x "$venv/bin/python" ]; then
        for base in python3.11 python3.12 python3 ""; do
            if [ -z "$base" ]; then
                echo "error: mm_rl needs Python 3.11 or 3.12 on the PATH." >&2
                exit 2
            fi
            "$base" -c 'import sys; exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null && break
        done
        "$base" -m venv "$venv"
    fi
    echo "Installing the pinned stack into $venv (several GB, once)." >&2
    [ -x "$venv/bin/uv" ] || "$venv/bin/python" -m pip install --quiet --disable-pip-version-check uv==0.13.15
    "$venv/bin/python" -m mm_rl.platform.stack "${MM_RL_DEV:-False}"
    "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --no-deps --no-build-isolation --editable "$ROOT"
    pins >"$venv/pins"
}

pins() { cat "$ROOT"/mm_rl/platform/requirements/{cpu,cuda,dev}.txt | cksum; }

is_ascend() {
    "$1" -c "from mm_rl.platform.detect import platform_name; exit(platform_name() != 'ascend')" 2>/dev/null
}

if PYTHON=$(command -v python || command -v python3) && has_stack "$PYTHON"; then
    :
elif is_ascend "$PYTHON"; then
    # A new .venv would not see the vendor's torch, and would train on the CPU.
    echo "error: $PYTHON lacks part of the stack. Run: pip install '$ROOT' && mm-rl setup${MM_RL_DEV:+ --dev}" >&2
    exit 2
else
    PYTHON="$ROOT/.venv/bin/python"
    if [ "$(cat "$ROOT/.venv/pins" 2>/dev/null)" != "$(pins)" ] || ! has_stack "$PYTHON"; then
        build_venv
    fi
fi
