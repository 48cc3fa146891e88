"""ServedEngine against real vLLM servers, with Hugging Face's log-probs as the oracle."""

import json
from functools import cached_property

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import oracle
from support.families import TEXT_ONLY, write_family
from support.material import recipe, write_mixed_rows
from support.mock_servers import MockProxy
from support.real_servers import RealServer

from mm_rl.checkpoint.hf_format import HfWeights
from mm_rl.config.roles import RolloutConfig
from mm_rl.data.dataset import open_dataset
from mm_rl.errors import InputError, RunError
from mm_rl.models.assets import find_assets, load_prompt_encoder
from mm_rl.rollout.served.checks import check_servers
from mm_rl.rollout.served.engine import ServedEngine
from mm_rl.sync.folder import write_version

pytestmark = pytest.mark.slow
TEMPERATURE, LONG, TOLERANCE = 0.7, 600, 1e-4
SETTINGS = {
    "temperature": TEMPERATURE,
    "top_p": 0.8,
    "ignore_eos": True,
    "max_pixels": None,
    "max_prompt_length": 1024,
    "max_model_len": 2048,
    "use_integrated_worker": False,
    "server_retries": 1,
}


class Case:
    """Two models, for even and odd versions, and three rows."""

    def __init__(self, family, folder, **values):
        self.folders = [write_family(family, folder / str(seed), seed) for seed in range(2)]
        self.rows = write_mixed_rows(folder / "rows", (0, 0, 0) if family in TEXT_ONLY else (1, 2, 0))
        self.values = SETTINGS | {"load": self.folders[0], "data_path": self.rows, "save": folder / "run"} | values
        self.config = recipe(**self.values)
        self.assets, self.encoder = (
            find_assets(self.config.model),
            load_prompt_encoder(self.config.model, self.config.data),
        )
        data = open_dataset(self.config.data, self.encoder.tokenizer).training
        self.prompts = [self.encoder.encode(data[row]) for row in range(3)]

    @cached_property
    def _oracle(self):
        return list(map(oracle.load_model, self.folders)), oracle.processed_prompts(self.folders[0], self.rows)

    def publish(self, version):
        model = self.assets.architecture
        source = HfWeights(self.folders[version % 2], model)
        tensors = (pair for weight in model.weights for pair in zip(weight.hf, source.read(weight), strict=True))
        return write_version(tensors, RolloutConfig.of(self.config), self.assets, version)

    @torch.no_grad()
    def gaps(self, version, row, response):
        models, inputs = self._oracle
        sample = oracle.Sample(inputs[row], response.token_ids.tolist())
        wanted, _ = oracle.token_logprobs(models[version % 2], sample, TEMPERATURE)
        return (wanted - torch.from_numpy(response.logprobs)).abs()

    def check_version(self, engine, version, rows):
        engine.load_folder(self.publish(version), version)
        for row in rows:
            engine.submit(row, self.prompts[row], 4, seed=100 * row)
        for row, responses in finish(engine, len(rows)).items():
            assert len({response.token_ids.tobytes() for response in responses}) == 4
            worst = max(self.gaps(version, row, response).max() for response in responses)
            print(f"version {version}, row {row}: {worst:.1e}")
            assert worst < TOLERANCE


def finish(engine, count):
    finished = {}
    while len(finished) < count:
        finished |= engine.step()
    return finished


def test_a_real_server_stops_at_a_string_across_tokens_on_both_routes(closing, tmp_path):
    server = closing(RealServer())
    case = Case("qwen2_5_vl", tmp_path, servers=[server.address], ignore_eos=False, max_tokens=40)
    server.start(case.config)
    server.wait()

    def sample(version, **values):
        config = RolloutConfig.of(recipe(**case.values | values))
        check_servers(config)
        engine = closing(ServedEngine(config, case.assets, case.encoder))
        engine.load_folder(case.publish(version), version)
        # The first row has an image, and the last has none.
        for row in (0, 2):
            engine.submit(row, case.prompts[row], 4, seed=100 * row)
        finished = finish(engine, 2)
        engine.close()
        return [(row, response) for row in (0, 2) for response in finished[row]]

    decode, free, stop = case.encoder.tokenizer.decode, sample(0), []
    for _, response in free:
        pairs = (decode(response.token_ids[n : n + 2]) for n in range(len(response.token_ids) - 2))
        stop += [text for text in pairs if len(text) > 1 and text.isascii() and text.isprintable()][:1]
    cut_rows = set()
    for (row, whole), (_, response) in zip(free, sample(2, stop=stop), strict=True):
        ids = whole.token_ids.tolist()
        end = next((n for n in range(1, len(ids)) if any(text in decode(ids[:n]) for text in stop)), None)
        assert response.token_ids.tolist() == ids[:end] and case.gaps(0, row, response).max() < TOLERANCE
        cut_rows |= {row} if end and not response.truncated else set()
    assert cut_rows == {0, 2}


@pytest.mark.parametrize(
    ("family", "tp"), [("qwen2_5_vl", 1), ("qwen3_vl_moe", 1), ("mistral3", 1), ("idefics3", 1), ("qwen3_moe", 2)]
)
def test_a_real_server_samples_from_each_version(family, tp, closing, tmp_path):
    server = closing(RealServer())
    case = Case(family, tmp_path, servers=[server.address], infer_tensor_parallel_size=tp, num_npus=tp)
    server.start(case.config)
    server.wait()
    check_servers(RolloutConfig.of(case.config))
    with pytest.raises(InputError, match=r"context of 2048 tokens.*vllm serve.* --max-model-len 4096"):
        check_servers(RolloutConfig.of(recipe(**case.values | {"max_model_len": 4096})))
    engine = closing(ServedEngine(RolloutConfig.of(case.config), case.assets, case.encoder))
    for version in range(2):
        case.check_version(engine, version, range(3))

    # New weights in mid-response: each token is from the old or the new, with nothing kept of the old.
    folder, before = case.publish(2), server.count("generation_tokens")
    engine.submit(3, case.prompts[1], 1, seed=7, max_tokens=LONG)
    server.command.until(lambda: server.count("generation_tokens") > before + 3, pause=0.01)
    engine.load_folder(folder, 2)
    (response,) = finish(engine, 1)[3]
    switch = int((case.gaps(1, 1, response) > TOLERANCE).int().argmax())
    assert 0 < switch < LONG == len(response.token_ids)
    assert case.gaps(2, 1, response)[switch:].max() < TOLERANCE

    # vLLM itself would only warn of this.
    damaged = case.publish(3) / "model.safetensors"
    save_file(dict(list(load_file(damaged).items())[1:]), damaged.with_name("new"))
    damaged.with_name("new").replace(damaged)
    with pytest.raises(RunError, match="could not load"):
        engine.load_folder(damaged.parent, 3)
    case.check_version(engine, 4, [0])


def test_a_real_prefill_and_decode_pair(closing, tmp_path):
    """With vLLM's example connector, which passes the cache through files."""
    prefill, decode = pair = closing(RealServer()), closing(RealServer())
    proxy = closing(MockProxy(prefill, decode))
    case = Case("qwen2_5_vl", tmp_path, servers=[proxy.address], control_servers=[server.address for server in pair])
    connector = {
        "kv_connector": "ExampleConnector",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
    }
    for server, role in zip(pair, ("kv_producer", "kv_consumer"), strict=True):
        server.start(case.config, "--kv-transfer-config", json.dumps(connector | {"kv_role": role}))
    for server in pair:
        server.wait()
    check_servers(RolloutConfig.of(case.config))
    engine = closing(ServedEngine(RolloutConfig.of(case.config), case.assets, case.encoder))
    # This connector ignores resets and salts. Only the images' hashes tell its entries apart, so text is sent once.
    for version, rows in enumerate((range(3), range(2))):
        before = decode.count("external_prefix_cache_hits")
        case.check_version(engine, version, rows)
        assert decode.count("external_prefix_cache_hits") > before


def test_a_server_without_the_extension_is_told_apart(closing, qwen):
    server = closing(RealServer())
    config = recipe(load=qwen(), servers=[server.address], use_integrated_worker=False)
    server.start(config, "--worker-extension-cls", "")
    server.wait()
    with pytest.raises(InputError, match="started without --worker-extension-cls"):
        check_servers(RolloutConfig.of(config))
