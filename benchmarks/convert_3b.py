"""Time and peak memory of converting random weights of Qwen2.5-VL-3B's shape, each step in a fresh process.

Needs 14 GiB of disk, and checks that the weights return bit for bit.
"""

import argparse
import hashlib
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = {
    "model_type": "qwen2_5_vl",
    "num_hidden_layers": 36,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048},
}
STEPS = (("hf-to-megatron", "--tp 2"), ("reshard", "--tp 2 --pp 4"), ("megatron-to-hf", ""))


def write_model(folder: Path) -> None:
    import numpy as np
    import torch

    from mm_rl.checkpoint.hf_format import write_hf_weights
    from mm_rl.models.families import read_architecture

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    random = np.random.default_rng(0)
    tensors = (
        (name, torch.from_numpy(random.integers(-(2**15), 2**15, shape, np.int16)).view(torch.bfloat16))
        for weight in read_architecture(folder).weights
        for name, shape in weight.hf.items()
    )
    write_hf_weights(tensors, folder)


def digests(folder: Path) -> dict[str, str]:
    found = {}
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            found[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def convert_here(arguments: list[str]) -> None:
    from mm_rl.cli.main import app

    app(["convert", *arguments], standalone_mode=False)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    # Not getrusage's peak, which is inherited from the parent.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    print(json.dumps({"cpu": usage.ru_utime + usage.ru_stime, "peak": peak / 2**20}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", help="where the temporary checkpoints go")
    parser.add_argument("--convert", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.convert:
        convert_here(arguments.convert)
        return
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        source = Path(scratch, "original")
        write_model(source)
        original = digests(source)
        print("| Step | Largest output file | Peak memory | Time | CPU time |\n|---|---|---|---|---|")
        for direction, layout in STEPS:
            target, start = Path(scratch, direction), time.perf_counter()
            command = [sys.executable, __file__, "--convert", direction, str(source), str(target), *layout.split()]
            seen = json.loads(subprocess.check_output(command).splitlines()[-1])
            seconds, largest = time.perf_counter() - start, max(path.stat().st_size for path in target.rglob("*"))
            print(
                f"| `{f'{direction} {layout}'.strip()}` | {largest / 2**30:.2f} GiB | {seen['peak']:.2f} GiB "
                f"| {seconds:.0f} s | {seen['cpu']:.0f} s |",
                flush=True,
            )
            shutil.rmtree(source)
            source = target
        if digests(source) != original:
            raise SystemExit("The weights changed on the way.")
        print("The exported files are identical to the original ones.")


if __name__ == "__main__":
    main()
