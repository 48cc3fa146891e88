"""One run of TRL's GRPOTrainer, with its own generation or with colocated vLLM."""

import itertools
import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset, Image, List
from trl import GRPOConfig, GRPOTrainer

from mm_rl.platform.detect import current_platform
from speed.bare_vllm import cpu_engine_settings
from speed.record import Record, describe_work
from speed.workloads import LEARNING_RATE, Workload, checksum_reward


def _dataset(rows: Path) -> Dataset:
    records = [json.loads(line) for line in rows.read_text().splitlines()]
    columns = {"prompt": [[{"role": "user", "content": row["problem"].removeprefix("<image>")}] for row in records]}
    if not records[0]["images"]:
        return Dataset.from_dict(columns)
    return Dataset.from_dict(columns | {"images": [row["images"] for row in records]}).cast_column(
        "images", List(Image())
    )


def _fit_vllm(workload: Workload, image_token: int, seen_prompts: list[list[int]]) -> None:
    """The engine gets each image's placeholder once, and on a CPU mm_rl's arguments without its patches."""
    from trl.generation import vllm_generation
    from vllm.model_executor.layers import utils

    settings = (
        {"limit_mm_per_prompt": {"image": 1, "video": 0}} if workload.on_device else cpu_engine_settings(workload)
    )

    class Engine(vllm_generation.LLM):
        def __init__(self, **arguments: Any) -> None:
            super().__init__(**arguments | settings)

        def reset_prefix_cache(self, *arguments: Any) -> bool:
            # TRL calls this after loading weights, which the CPU kernels must then pack again.
            for layer in self.llm_engine.model_executor.driver_worker.model_runner.model.modules():
                if hasattr(layer, "cpu_linear"):
                    utils.dispatch_cpu_unquantized_gemm(layer, remove_weight=False)
            return super().reset_prefix_cache(*arguments)

        def generate(self, prompts: list[dict[str, Any]], **arguments: Any) -> Any:
            for prompt in prompts:
                runs = itertools.groupby(prompt["prompt_token_ids"])
                prompt["prompt_token_ids"] = [
                    n for token, run in runs for n in ([token] if token == image_token else run)
                ]
            outputs = super().generate(prompts, **arguments)
            seen_prompts.extend(output.prompt_token_ids for output in outputs)
            return outputs

    vllm_generation.LLM = Engine


def run(
    workload: Workload, model_folder: Path, rows: Path, steps: int, with_vllm: bool, micro_batch: int, started: float
) -> Record:
    processor = transformers.AutoProcessor.from_pretrained(model_folder, padding_side="left")
    dtype = torch.bfloat16 if workload.on_device else torch.float32
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_folder, dtype=dtype)
    model.model.visual.requires_grad_(workload.trains_tower)
    banned = [model.config.image_token_id, model.config.video_token_id, model.config.vision_start_token_id]
    # TRL would end a response there, even with ignore_eos.
    banned.append(processor.tokenizer.eos_token_id)
    prompts, lengths, advantages, stamps = [], [], [], []
    if with_vllm:
        _fit_vllm(workload, model.config.image_token_id, prompts)
        generation = {"ignore_eos": True, "logit_bias": dict.fromkeys(banned, -100.0), "detokenize": False}
    else:
        generation = {"suppress_tokens": banned}

    class Trainer(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            batch = super()._generate_and_score_completions(inputs)
            if not with_vllm:
                masks = batch["prompt_mask"].bool()
                prompts.extend(ids[mask].tolist() for ids, mask in zip(batch["prompt_ids"], masks, strict=True))
            lengths.extend(batch["completion_mask"].sum(1).tolist())
            advantages.extend(batch["advantages"].tolist())
            return batch

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            # As for mm_rl, the peak of start-up does not count.
            current_platform().take_peak_memory()
            stamps.append(time.time())

        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            if state.global_step % workload.updates == 0:
                if workload.on_device:
                    current_platform().runtime.synchronize()
                stamps.append(time.time())

    def reward(completions: list[Any], **_: Any) -> list[float]:
        return [checksum_reward(completion[0]["content"]) for completion in completions]

    passes = workload.prompts * workload.samples // micro_batch
    settings = GRPOConfig(
        output_dir=str(rows.with_name("trl")),
        use_cpu=not workload.on_device,
        bf16=workload.on_device,
        max_steps=steps * workload.updates,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        num_generations=workload.samples,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=passes // workload.updates,
        steps_per_generation=passes,
        max_completion_length=workload.response_tokens,
        generation_kwargs=generation,
        shuffle_dataset=False,
        epsilon_high=0.28,
        use_vllm=with_vllm,
        vllm_max_model_length=workload.prompt_tokens + workload.response_tokens,
        # Each of these would cost TRL time.
        gradient_checkpointing=False,
        vllm_importance_sampling_correction=False,
        pad_to_multiple_of=None,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, reward, settings, _dataset(rows), processing_class=processor, callbacks=[Clock()])
    trainer.train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return Record(
        startup_seconds=stamps[0] - started,
        step_seconds=[after - before for before, after in itertools.pairwise(stamps)],
        peak_bytes=current_platform().take_peak_memory(),
        work=describe_work(
            prompts=prompts,
            response_lengths=lengths,
            advantages=advantages,
            updates=trainer.state.global_step,
            threads=torch.get_num_threads(),
            dtype=str(trained[0].dtype),
            trained_parameters=sum(weight.numel() for weight in trained),
        ),
    )
