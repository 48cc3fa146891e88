"""The part that runs inside `vllm serve`, by `--worker-extension-cls`. vLLM mixes it into each rank's worker.

vLLM's own reload only warns of a missing tensor, and nothing tells which weights a server holds.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.v1.serial_utils import MMF_CLASS_TO_FACTORY

from mm_rl.checkpoint.hf_format import HfWeights
from mm_rl.models.architecture import Architecture
from mm_rl.models.families import read_architecture
from mm_rl.platform.detect import current_platform, platform_name
from mm_rl.platform.patches.vllm_images import sparse_placeholders
from mm_rl.platform.patches.vllm_sampler import BatchedSampler
from mm_rl.rollout.served.checks import Facts
from mm_rl.sync.verified_load import load_and_verify

# For its patches, which must precede the model. This import is all that vLLM runs of an extension by then.
current_platform().engine_arguments(memory_share=1.0, full_cache_bytes=0, ranks_on_node=1)


class Extension:
    model_runner: Any
    vllm_config: Any
    _mm_rl_stamp: str | None = None

    def mm_rl_facts(self) -> dict[str, Any]:
        config, model = self.vllm_config, self.vllm_config.model_config
        features = {
            "pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
            "data parallelism": config.parallel_config.data_parallel_size > 1,
            "quantization": model.quantization,
            "speculative decoding": config.speculative_config,
            "LoRA": config.lora_config,
            # vllm-ascend's next step can overwrite what this one still reads.
            "async scheduling on Ascend": config.scheduler_config.async_scheduling and platform_name() == "ascend",
            "the V2 model runner": getattr(self, "use_v2_model_runner", False),
        }
        return Facts(
            context=model.max_model_len,
            max_sequences=config.scheduler_config.max_num_seqs,
            dtype=str(model.dtype).removeprefix("torch."),
            vocabulary=model.get_vocab_size(),
            hidden=model.get_hidden_size(),
            logprobs_mode=model.logprobs_mode,
            unsupported=[name for name, on in features.items() if on],
            image_fields=_image_fields(self),
            has_tokenizer=not model.skip_tokenizer_init,
        ).model_dump()

    def mm_rl_stamp(self) -> dict[str, Any]:
        return {"stamp": self._mm_rl_stamp}

    def mm_rl_load(self, folder: str, stamp: str, truncates: str) -> dict[str, Any]:
        """Returns the stamp that it had. Arguments are strings, as vLLM's route passes nothing else.

        `truncates` is unused here. Trainers send it because the first release's extension needs it.
        """
        previous, self._mm_rl_stamp = self._mm_rl_stamp, None
        try:
            model = read_architecture(Path(folder))
            _adapt(self.model_runner, model.feature_ids)
            load_and_verify(self.model_runner, _tensors(Path(folder), model, self.model_runner), model)
        except Exception as error:  # Raised in one rank, it would leave the other ranks' replies unread.
            return {"error": f"{type(error).__name__}: {error}"}
        self._mm_rl_stamp = stamp
        return {"stamp": previous}


def _tensors(folder: Path, model: Architecture, runner: Any) -> Iterator[tuple[str, Tensor]]:
    source = HfWeights(folder, model)
    return (
        (name, tensor.to(runner.device, runner.model_config.dtype))
        for weight in model.weights
        for name, tensor in zip(weight.hf, source.read(weight), strict=True)
    )


@functools.cache
def _image_fields(worker: Any) -> dict[str, tuple[str, bool]]:
    model = worker.vllm_config.model_config
    if not MULTIMODAL_REGISTRY.supports_multimodal_inputs(model):
        return {}
    fields = MULTIMODAL_REGISTRY.create_processor(model)._get_mm_fields_config({}, {})
    return {
        name: (MMF_CLASS_TO_FACTORY[type(entry.field)], entry.field.keep_on_cpu)
        for name, entry in fields.items()
        if entry.modality in ("image", "video")
    }


@functools.cache
def _adapt(runner: Any, feature_ids: tuple[int, ...]) -> None:
    current_platform().adapt_engine(runner)
    sparse_placeholders(runner, feature_ids)
    BatchedSampler(runner)
