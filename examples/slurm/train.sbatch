#!/usr/bin/env bash
# Usage: sbatch [--nodes=N --time=T --partition=P] examples/slurm/train.sbatch RECIPE [a.b=c ...]
# Submit it from a shell in which `mm-rl` works. The job requeues itself until the run is complete.
# See docs/clusters.md.
#SBATCH --job-name=mm_rl
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail
recipe=${1:?Give a recipe: sbatch train.sbatch RECIPE}
shift

export RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

job() { squeue --noheader --jobs="$SLURM_JOB_ID" --format="$1"; }

requeue() {
    if ((${SLURM_RESTART_COUNT:-0} < ${MM_RL_MAX_REQUEUES:-100})); then
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "error: The job has been requeued ${SLURM_RESTART_COUNT:-0} times. Submit it again to go on." >&2
    fi
}

# The time left is [[days-]hours:]minutes:seconds, or UNLIMITED. Some is kept for starting and leaving Python.
budget=()
if [[ $(job %L) =~ ^(([0-9]+)-)?(([0-9]+):)?([0-9]+):([0-9]+)$ ]]; then
    left=("${BASH_REMATCH[@]}")
    seconds=$((((10#0${left[2]} * 24 + 10#0${left[4]}) * 60 + 10#${left[5]}) * 60 + 10#${left[6]}))
    budget=("megatron_training.exit_duration_in_mins=$((seconds > 90 ? (seconds - 30) / 60 : 1))")
fi

# This shell gets SIGTERM at the time limit, from scancel, and from a requeue. Only the first needs one.
trap '[[ $(job %r) != TimeLimit ]] || requeue; trap "" TERM; wait; exit 130' TERM
srun --kill-on-bad-exit=0 --wait=0 --cpu-bind=none mm-rl train "$recipe" "${budget[@]}" "$@" &
wait $!
status=$?
if ((status == 130)) && [[ $(job %T) == RUNNING ]]; then
    requeue
fi
exit $status
