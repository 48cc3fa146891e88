"""The shell's variables: harmful ones, CANN's, and the list of visible devices."""

from collections.abc import Iterator, Mapping

from mm_rl.doctor.findings import Finding
from mm_rl.platform.reported_memory import mask_entries
from mm_rl.platform.variables import REQUIRED, harm

_CANN = {"ASCEND_HOME_PATH": "ascend-toolkit", "ATB_HOME_PATH": "nnal/atb"}
_BLOCKING = ("ASCEND_LAUNCH_BLOCKING", "CUDA_LAUNCH_BLOCKING")


def check_variables(platform: str, variables: Mapping[str, str]) -> Iterator[Finding]:
    findings = []
    for name, value in sorted(variables.items()):
        reason = harm(name, value, REQUIRED)
        if name.startswith("RAY_EXPERIMENTAL_NOSET_") and value.lower() in ("1", "true"):
            reason = "each worker must see its own device alone"
        if reason:
            findings.append(Finding("note", name, f"is {value}, which workers do not take: {reason}", "Unset it."))
        elif name in _BLOCKING and value == "1":
            findings.append(Finding("note", name, "is 1, which is for debugging and very slow", "Unset it."))
        elif name == "CUDA_VISIBLE_DEVICES" and platform == "cuda" and "MIG-" in value:
            findings.append(
                Finding("FAIL", name, "names a MIG instance, which vLLM cannot look up", "List whole GPUs.")
            )
    for name, folder in _CANN.items() if platform == "ascend" else ():
        if not variables.get(name):
            cure = f"Run `source /usr/local/Ascend/{folder}/set_env.sh`; examples/rl/run_dapo.sh does that itself."
            findings.append(Finding("FAIL", name, "is not set, so CANN's libraries cannot be found", cure))
    yield from findings or [Finding("ok", "variables", "none is harmful")]


def check_device_mask(mask: str, variables: Mapping[str, str], seen: int) -> Finding:
    if mask not in variables:
        if not seen:
            return Finding("FAIL", "devices", "torch sees none", "Check the driver, and the container's devices.")
        return Finding("ok", "devices", f"{seen} visible")
    listed = mask_entries(variables[mask])
    if seen and len(listed) == len(set(listed)) == seen:
        return Finding("ok", "devices", f"{seen} visible, by {mask}={variables[mask]}")
    text = f"is {variables[mask]!r}, but torch sees {seen} devices"
    return Finding("FAIL", mask, text, "List each device once, in rising order and only those that exist, or unset it.")
