# Sourced by the launch scripts. On an Ascend machine, loads the parts of CANN's environment that the
# shell lacks; Python and Ray must start after that. Set MM_RL_CANN_ROOT if CANN is installed elsewhere.

# A function, so that CANN's scripts do not take the launch script's arguments for their own.
load_cann() {
    local -
    local root=${MM_RL_CANN_ROOT:-/usr/local/Ascend} toolkit
    # They read unset variables, and probe with commands that may fail.
    set +eu +o pipefail
    for toolkit in "$root/ascend-toolkit/set_env.sh" "$root/cann/set_env.sh"; do
        if [ -z "$ASCEND_HOME_PATH" ] && [ -f "$toolkit" ]; then source "$toolkit"; fi
    done
    if [ -z "$ATB_HOME_PATH" ] && [ -f "$root/nnal/atb/set_env.sh" ]; then source "$root/nnal/atb/set_env.sh"; fi
    # HCCL and Ray open many sockets.
    if [ -n "$ASCEND_HOME_PATH" ]; then ulimit -Sn hard; fi
    return 0
}

[ "${MM_RL_PLATFORM:-ascend}" != ascend ] || load_cann
