"""An export as vLLM's own loader reads it."""

import torch

from mm_rl.config.roles import RolloutConfig
from mm_rl.data.dataset import open_dataset
from mm_rl.models.assets import load_prompt_encoder
from mm_rl.workers.rollout import RolloutWorker
from support import oracle
from support.material import recipe


def assert_vllm_loads(workers, folder, rows_file):
    """vLLM reads the files itself and gets no sync. Its samples have the log-probs that transformers gives them."""
    config = recipe(load=folder, data_path=rows_file)
    # A recipe may not ask for this.
    config = config.changed({("engine", "vllm_arguments"): {"load_format": "safetensors"}})
    encoder, group = load_prompt_encoder(config.model, config.data), workers.of(config)
    group.create(RolloutWorker, RolloutConfig.of(config), ())
    rows = open_dataset(config.data, encoder.tokenizer).training
    (responses,) = group.run_on([0], _sample, [encoder.encode(rows[row]) for row in range(3)])
    model = oracle.load_model(folder)
    for inputs, response in zip(oracle.processed_prompts(folder, rows_file)[:3], responses, strict=True):
        with torch.no_grad():
            wanted, _ = oracle.token_logprobs(model, oracle.Sample(inputs, response.token_ids.tolist()))
        torch.testing.assert_close(torch.from_numpy(response.logprobs), wanted, atol=1e-4, rtol=0)


def _sample(worker, prompts):
    finished = {}
    for number, prompt in enumerate(prompts):
        worker.engine.submit(number, prompt, 1, seed=number)
    while len(finished) < len(prompts):
        finished.update(worker.engine.step())
    return [finished[number][0] for number in range(len(prompts))]
