#!/usr/bin/env bash
# Usage: bash tools/test_on_ascend_versions.sh torch-2.10|megatron-0.18 [pytest arguments]
# Runs the training-side tests on the CPU with the versions that Ascend machines have:
#   torch-2.10      torch 2.10 and the pinned megatron-core
#   megatron-0.18   torch 2.10 and megatron-core 0.18, which needs Python 3.12
# Needs uv, and for the second also python3.12 or micromamba. The environment (about 8 GB) is deleted
# afterwards, unless KEEP names a folder to keep it in. It has no vLLM, whose CPU build needs torch 2.11.
set -euo pipefail
cd "$(dirname "$0")/.."

case "${1:-}" in
torch-2.10) megatron=$(grep '^megatron-core' mm_rl/platform/requirements/common.in) ;;
megatron-0.18) megatron=megatron-core==0.18.0 ;;
*) sed -n '2s/^# //p' "$0" >&2 && exit 2 ;;
esac
uv=$(PATH="$PATH:.venv/bin" command -v uv) || { echo "error: this needs uv on the PATH." >&2 && exit 2; }
if [ -n "${KEEP:-}" ]; then
    folder="$KEEP/$1"
else
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
fi

if [ "$1" = torch-2.10 ]; then
    python=$(command -v python3)
elif ! python=$(python3.12 -c 'import sys; print(sys.executable)' 2>/dev/null); then
    command -v micromamba >/dev/null || { echo "error: this needs python3.12 or micromamba on the PATH." >&2 && exit 2; }
    python="$folder/python/bin/python"
    [ -x "$python" ] || micromamba create --quiet --yes --prefix "$folder/python" --channel conda-forge python=3.12
fi
shift

[ -d "$folder/venv" ] || "$uv" venv --quiet --python "$python" "$folder/venv"
# Everything else stays at its pinned version, so that a failure is due to what was changed.
cat mm_rl/platform/requirements/{cpu,dev}.txt | grep -oE '^[a-z0-9_.-]+==[^ ;]+' |
    grep -vE '^(torch|triton|nvidia-|cuda-|megatron-core)' >"$folder/pins.txt"
grep -v '^megatron-core' mm_rl/platform/requirements/common.in >"$folder/wanted.txt"
"$uv" pip install --quiet --python "$folder/venv/bin/python" -c "$folder/pins.txt" -r "$folder/wanted.txt" \
    torch==2.10.0 torchvision==0.25.0 "$megatron" pytest pytest-timeout hypothesis peft trl
"$uv" pip list --quiet --python "$folder/venv/bin/python" | grep -E '^(torch|megatron-core|transformers) '
"$folder/venv/bin/python" --version
# That one test needs vLLM.
engine=tests/distributed/training/test_lora_against_peft.py::test_a_run_saves_only_adapters_resumes_and_exports_both_forms
MM_RL_PLATFORM=cpu PYTHONPATH="$PWD" "$folder/venv/bin/python" -m pytest tests/{unit,distributed}/training --deselect $engine "$@"
