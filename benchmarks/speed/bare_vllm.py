"""Generation alone by `vllm.LLM.generate`, with no seeds, log-probs or banned tokens: the least that vLLM can do."""

import json
import time
from pathlib import Path
from typing import Any

from speed.record import Record
from speed.workloads import Workload


def cpu_engine_settings(workload: Workload) -> dict[str, Any]:
    """mm_rl's engine arguments on a CPU, and the patches without which vLLM starts slowly or cannot reload."""
    from mm_rl.platform.patches.vllm_on_cpu import keep_linear_weights, no_eager_warm_up

    keep_linear_weights()
    no_eager_warm_up()
    length = workload.prompt_tokens + workload.response_tokens
    # 6 layers of keys and values, for 2 heads of 64 in fp32.
    cache_bytes = (workload.prompts * workload.samples + 1) * (length + 128) * 6 * 2 * 2 * 64 * 4
    settings = {"enforce_eager": True, "block_size": 32, "kv_cache_memory_bytes": cache_bytes, "dtype": "float32"}
    return settings | {
        "skip_mm_profiling": True,
        "limit_mm_per_prompt": {"image": 1, "video": 0},
        "max_model_len": length,
    }


def run(workload: Workload, model: Path, rows: Path, steps: int, started: float) -> Record:
    from PIL import Image
    from transformers import AutoProcessor
    from vllm import LLM, SamplingParams

    processor, prompts = AutoProcessor.from_pretrained(model), []
    for row in map(json.loads, rows.read_text().splitlines()):
        parts = [{"type": "image"}] * len(row["images"])
        parts.append({"type": "text", "text": row["problem"].removeprefix("<image>")})
        text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        images = {"multi_modal_data": {"image": Image.open(row["images"][0])}} if row["images"] else {}
        prompts.append({"prompt": text} | images)
    engine = LLM(str(model), distributed_executor_backend="external_launcher", seed=0, **cpu_engine_settings(workload))
    sampling = SamplingParams(
        n=workload.samples, max_tokens=workload.response_tokens, ignore_eos=True, detokenize=False
    )
    record, tokens = Record(startup_seconds=time.time() - started), 0
    for first in range(0, steps * workload.prompts, workload.prompts):
        began = time.time()
        outputs = engine.generate(prompts[first : first + workload.prompts], sampling, use_tqdm=False)
        record.step_seconds.append(time.time() - began)
        tokens += sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
    record.work = {"response_tokens": tokens}
    return record
