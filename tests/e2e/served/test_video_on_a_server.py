"""Videos on a real vLLM server, with Hugging Face's log-probs as the oracle."""

import pytest
import torch
from support import oracle
from support.material import recipe
from support.real_servers import RealServer
from support.videos import write_video_rows

from mm_rl.checkpoint.hf_format import HfWeights
from mm_rl.config.roles import RolloutConfig
from mm_rl.data.dataset import open_dataset
from mm_rl.models.assets import find_assets, load_prompt_encoder
from mm_rl.rollout.served.engine import ServedEngine
from mm_rl.sync.folder import write_version


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_real_server_has_the_log_probs_of_transformers(family, tiny, closing, tmp_path):
    server, rows_file, folder = closing(RealServer()), write_video_rows(tmp_path), tiny(family)
    values = {"load": folder, "data_path": rows_file, "save": tmp_path / "run", "use_integrated_worker": False}
    config = recipe(**values, servers=[server.address])
    server.start(config)
    assets, encoder = find_assets(config.model), load_prompt_encoder(config.model, config.data)
    rows, source = open_dataset(config.data, encoder.tokenizer).training, HfWeights(folder, assets.architecture)
    tensors = (pair for one in assets.architecture.weights for pair in zip(one.hf, source.read(one), strict=True))
    server.wait()
    engine = closing(ServedEngine(RolloutConfig.of(config), assets, encoder))
    engine.load_folder(write_version(tensors, RolloutConfig.of(config), assets, 0), 0)
    for number in range(len(rows)):
        engine.submit(number, encoder.encode(rows[number]), 2, seed=number)
    finished, model = {}, oracle.load_model(folder)
    while len(finished) < len(rows):
        finished |= engine.step()
    for number, inputs in enumerate(oracle.processed_prompts(folder, rows_file)):
        for response in finished[number]:
            wanted, _ = oracle.token_logprobs(model, oracle.Sample(inputs, response.token_ids.tolist()))
            torch.testing.assert_close(torch.from_numpy(response.logprobs), wanted, atol=1e-4, rtol=0)
