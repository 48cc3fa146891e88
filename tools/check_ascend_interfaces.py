"""Compare the names and signatures that mm_rl uses with the real torch_npu and vllm-ascend.

    python tools/check_ascend_interfaces.py [WHEEL_OR_FOLDER ...]

Reads wheels, or folders that hold the packages, and imports neither, so it needs no NPU. Without
arguments it reads the installed ones. Exits with 1 if anything differs.
"""

import ast
import functools
import importlib.util
import re
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

from vendor_doubles.npu_operators import SCHEMAS, WITHOUT_BACKWARD  # noqa: E402
from vendor_doubles.runtime import Runtime  # noqa: E402

from mm_rl.platform.ascend import CUSTOM_OPERATORS, AscendPlatform  # noqa: E402
from mm_rl.platform.variables import VLLM_RELEASE  # noqa: E402

Check = tuple[str, bool]


class Sources:
    def __init__(self, places: list[str]) -> None:
        self._roots: list[Any] = [zipfile.Path(p) if zipfile.is_zipfile(p) else Path(p) for p in places]

    def text(self, file: str) -> str:
        for root in self._roots:
            if (root / file).exists():
                return (root / file).read_text(encoding="utf-8")
        sys.exit(f"error: {file} is in none of the given places. Name the wheels of torch_npu and vllm-ascend.")

    def definition(self, file: str, *path: str) -> Any:
        """A class, function or method; None if it is not there."""
        node: Any = ast.parse(self.text(file))
        for name in path:
            node = next((child for child in node.body if getattr(child, "name", None) == name), None)
            if node is None:
                return None
        return node


def our_calls(owner: str, *files: str) -> Iterator[tuple[str, int, list[Any]]]:
    """Each call of `owner.name(...)` in our source: the name, the count of positional arguments, the keywords."""
    for file in files:
        for call in ast.walk(ast.parse((ROOT / file).read_text())):
            if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[0] == owner:
                yield ast.unparse(call.func).rpartition(".")[2], len(call.args), [word.arg for word in call.keywords]


def fits(names: list[str], required: int, positional: int, keywords: list[str]) -> bool:
    rest = names[positional:]
    return positional <= len(names) and set(names[positional:required]) <= set(keywords) <= set(rest)


def takes(function: Any, positional: int, keywords: list[str]) -> bool:
    if function is None:
        return False
    names = [argument.arg for argument in function.args.args if argument.arg != "self"]
    return fits(names, len(names) - len(function.args.defaults), positional, keywords)


def operators(sources: Sources) -> Iterator[Check]:
    listing = sources.text("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml")
    backward = sources.text("torch_npu/include/torch_npu/csrc/aten/Functions.h")
    for name, positional, keywords in our_calls("torch.ops.npu", "mm_rl/platform/ascend.py"):
        found = re.search(rf"func: ({name}\(.*)", listing)
        yield f"{name} exists", bool(found)
        if found:
            schema = torch._C.parse_schema(found[1])
            names = [argument.name for argument in schema.arguments]
            required = sum(not argument.has_default_value() for argument in schema.arguments)
            yield f"{name} takes our arguments", fits(names, required, positional, keywords)
            yield f"{name} has the schema of its double", schema == torch._C.parse_schema(name + SCHEMAS[name])
            if name not in WITHOUT_BACKWARD:
                yield f"{name} has a backward pass", f"{name.title().replace('_', '')}Backward" in backward


def runtime(sources: Sources) -> Iterator[Check]:
    exported = sources.text("torch_npu/npu/__init__.py")
    calls = {call[0]: call for call in our_calls("self.runtime", "mm_rl/platform/accelerator.py")}
    for name, positional, keywords in calls.values():
        found = (sources.definition(f"torch_npu/npu/{file}.py", name) for file in ("__init__", "utils", "memory"))
        yield (
            f"torch.npu.{name}",
            f'"{name}"' in exported and takes(next(filter(None, found), None), positional, keywords),
        )
    yield "the variable that masks devices", AscendPlatform.device_mask in exported

    profiler = functools.partial(sources.definition, "torch_npu/profiler/profiler.py")
    yield "the profiler's activities", "activities" in [a.arg for a in profiler("profile", "__init__").args.kwonlyargs]
    yield "the profiler's start and stop", all(takes(profiler("profile", name), 0, []) for name in ("start", "stop"))
    yield "the profiler's export_chrome_trace", takes(profiler("_KinetoProfile", "export_chrome_trace"), 1, [])


def engine(sources: Sources) -> Iterator[Check]:
    worker = functools.partial(sources.definition, "vllm_ascend/worker/worker.py", "NPUWorker")
    yield "the worker's sleep(level)", takes(worker("sleep"), 0, ["level"])
    yield "the worker's wake_up(tags)", takes(worker("wake_up"), 0, ["tags"])
    for tag in ("weights", "kv_cache"):
        yield f"the memory tag {tag}", f"use_memory_pool(tag='{tag}')" in ast.unparse(worker())
    yield "the worker takes the device of LOCAL_RANK", "npu:{self.local_rank}" in ast.unparse(worker())

    file = "vllm_ascend/worker/model_runner_v1.py"
    runner = sources.definition(file, "NPUModelRunner")
    # reload_weights, encoder_cache and model_config come from the base class, which the CPU tests drive.
    inherits = [ast.unparse(base) for base in runner.bases] == ["GPUModelRunner"]
    yield (
        "the runner has vLLM's reload_weights and _execute_mm_encoder",
        inherits
        and not any(sources.definition(file, runner.name, name) for name in ("reload_weights", "_execute_mm_encoder")),
    )
    for name in ("sampler", "kv_cache_config"):
        yield f"the runner's {name}", f"self.{name} = " in ast.unparse(runner)
    sampler = functools.partial(sources.definition, "vllm_ascend/sample/sampler.py")
    yield "the sampler's topk_topp_sampler", "self.topk_topp_sampler = " in ast.unparse(sampler("AscendSampler"))
    yield (
        "the sampler has vLLM's sample and forward",
        not any(sampler("AscendSampler", n) for n in ("sample", "forward")),
    )
    yield (
        "the sampler's own top-k and top-p",
        "self.apply_top_k_top_p = " in ast.unparse(sampler("AscendTopKTopPSampler")),
    )
    yield (
        "the runner counts each row's tokens",
        "self.input_batch.num_tokens_no_spec[req_idx] = " in ast.unparse(runner),
    )

    utilities = sources.text("vllm_ascend/utils.py")
    names = ("ASCEND_CUSTOM_OPP_PATH", *CUSTOM_OPERATORS.split("/"))
    yield "the folder of the custom operators", all(f'"{name}"' in utilities for name in names)
    yield "the release that VLLM_VERSION names", f'vllm_version_is("{VLLM_RELEASE}")' in sources.text(file)
    yield "kv_cache_memory_bytes", "kv_cache_memory_bytes" in ast.unparse(worker("determine_available_memory"))

    platform = type("WithoutDevice", (AscendPlatform,), {"runtime": Runtime()})()
    arguments = platform.engine_arguments(memory_share=1, full_cache_bytes=1, ranks_on_node=1)
    for key in arguments["additional_config"]:
        yield f"additional_config's {key}", f'"{key}"' in sources.text("vllm_ascend/ascend_config.py")
    yield "VLLM_ASCEND_ENABLE_NZ", '"VLLM_ASCEND_ENABLE_NZ"' in sources.text("vllm_ascend/envs.py")
    yield "the sampler still lacks the logprobs_mode", "AscendSampler()" in ast.unparse(runner)
    yield "keep_events is still needed", "torch.cuda.Event = _EventPlaceholder" in sources.text(file)


def main() -> None:
    specs = (importlib.util.find_spec(name) for name in ("torch_npu", "vllm_ascend"))
    sources = Sources(sys.argv[1:] or [str(Path(spec.origin).parents[1]) for spec in specs if spec and spec.origin])
    checks = [*operators(sources), *runtime(sources), *engine(sources)]
    for text, holds in checks:
        print("ok  " if holds else "FAIL", text)
    held = sum(holds for _, holds in checks)
    print(f"{held} of {len(checks)} hold.")
    sys.exit(held < len(checks))


if __name__ == "__main__":
    main()
