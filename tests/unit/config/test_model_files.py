"""Model files, and the recipes and the reference page that ship with mm_rl."""

import json
import re
import runpy

import huggingface_hub
import pytest
from support.in_process import output_of, refusal_of
from support.material import ROOT
from support.published_sizes import write_published_config

from mm_rl import load_config
from mm_rl.config.inert import ALWAYS_INERT
from mm_rl.config.model_file import read_model_file
from mm_rl.config.schema import SETTING_KEYS

PAGE = ROOT / "docs/configuration.md"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def download(name, allow_patterns):
        assert "*.safetensors" not in allow_patterns
        return write_published_config(tmp_path, re.fullmatch(r"Qwen/Qwen2\.5-VL-(\d+B)-Instruct", name)[1].lower())

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(ROOT)


@pytest.mark.parametrize(
    ("size", "parameters", "dp", "replicas"),
    [("3b", 3_754_622_976, 4, 8), ("7b", 8_292_166_656, 2, 8), ("32b", 33_452_718_336, 1, 4)],
)
def test_each_example_plans_against_the_real_sizes(hub, size, parameters, dp, replicas):
    plan = json.loads(output_of("plan", f"examples/rl/qwen2.5vl_{size}.yaml", "--json"))
    assert (plan["parameters"], plan["data_parallel_size"], plan["rollout_replicas"]) == (parameters, dp, replicas)
    assert plan["config"]["model"] == f"configs/model/qwen2.5vl_{size}.yaml"
    assert plan["no_effect"] == {}


def test_another_models_file_is_refused(hub):
    message = refusal_of("plan", "examples/rl/qwen2.5vl_7b.yaml", "model=configs/model/qwen2.5vl_3b.yaml")
    assert "text_decoder.num_layers is 36 in the model file configs/model/qwen2.5vl_3b.yaml, but 28" in message


def test_the_key_tables_are_in_sync():
    page = PAGE.read_text("utf-8")
    assert runpy.run_path(str(ROOT / "tools/recipe_keys.py"))["refreshed"](page) == page, "run tools/recipe_keys.py"


def test_the_pages_short_recipe_plans(hub, tmp_path):
    text = re.search(r"```yaml\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[1]
    assert len(text.splitlines()) == 10
    (tmp_path / "short.yaml").write_text(text)
    assert json.loads(output_of("plan", tmp_path / "short.yaml", "--json"))["samples_per_iteration"] == 256


@pytest.fixture
def with_model_file(tmp_path):
    """The arguments of a 32B recipe whose model file is JSON in MindSpeed's form."""

    def write(decoder=(), tower=(), **top):
        content = {
            "model_id": "qwen2_5vl",
            "img_context_token_id": 151655,
            "video_encoder": None,
            "text_decoder": {"num_layers": 64, "rope_theta": 1000000.0, "mrope_section": [16, 24, 24], **dict(decoder)},
            "image_encoder": {
                "vision_encoder": {"fullatt_block_indexes": [7, 15, 23, 31], "window_attn_size": 112, **dict(tower)},
                "vision_projector": {"model_id": "lnmlp", "num_layers": 1, "ffn_hidden_size": 5120},
            },
        }
        (tmp_path / "model.json").write_text(json.dumps(content | top, indent=4))
        (tmp_path / "recipe.yaml").write_text("rl_config: {actor_resource: {num_npus: 16}}")
        weights = write_published_config(tmp_path / "hf", "32b")
        return [tmp_path / "recipe.yaml", f"model={tmp_path}/model.json", f"actor_config.load={weights}"]

    return write


def test_a_model_file_gives_defaults_and_the_recipe_wins(with_model_file):
    recipe, *paths = with_model_file({"recompute_granularity": "full"}, {"freeze": False})
    model = load_config(recipe, paths).model
    assert (model.recompute, model.freeze_tower, model.freeze_projector) == ("full", False, False)
    model = load_config(
        recipe, [*paths, "actor_config.recompute_granularity=null", "actor_config.freeze_projector=true"]
    ).model
    assert (model.recompute, model.freeze_projector) == (None, True)


@pytest.mark.parametrize(("stages", "layers"), [(2, [30, 34]), (4, [16] * 4), (1, [64])])
def test_its_stage_split_applies_to_its_own_number_of_stages(with_model_file, stages, layers):
    arguments = with_model_file({"pipeline_num_layers": [30, 34]}, {"pipeline_num_layers": [32, 0]})
    plan = output_of("plan", *arguments, f"actor_config.pipeline_model_parallel_size={stages}", "--json")
    assert json.loads(plan)["pipeline_layers"] == layers


def test_keys_that_mindspeed_ships_with_odd_values_have_no_effect(with_model_file):
    arguments = with_model_file({"position_embedding_type": "mrope", "rope_scaling": None}, {"llm_hidden_size": 1280})
    listed = {name.rpartition(".")[2] for name in json.loads(output_of("plan", *arguments, "--json"))["no_effect"]}
    assert listed >= {"position_embedding_type", "rope_scaling", "llm_hidden_size"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"decoder": {"hidden_sise": 5120}}, "Did you mean text_decoder.hidden_size?"),
        ({"text_decodr": {"num_layers": 2}}, "Did you mean text_decoder.num_layers?"),
        ({"decoder": {"untie_embeddings_and_output_weights": False}}, "but True by the HF config"),
        ({"decoder": {"mrope_section": [32, 16, 16]}}, "but [16, 24, 24] by the HF config"),
        ({"tower": {"window_attn_size": 224}}, "but 112 by the HF config"),
        ({"tower": {"intermediate_size": 3420}}, "but 3456 by the HF config"),
        ({"tower": {"pipeline_num_layers": [16, 16]}}, "always runs on the first"),
    ],
)
def test_a_wrong_model_file(with_model_file, content, message):
    assert message in refusal_of("plan", *with_model_file(**content))


@pytest.mark.parametrize("entry", [{"hidden_dropout": 0.1}, {"fp16": True}, {"rope_scaling": {"factor": 4}}])
def test_a_value_that_is_not_applied_loads_with_a_warning(entry, tmp_path):
    (path := tmp_path / "model.json").write_text(json.dumps({"text_decoder": entry | {"attention_dropout": 0}}))
    (warning,) = read_model_file(str(path)).warnings
    assert f"text_decoder.{next(iter(entry))}" in warning


def test_no_setting_is_listed_as_always_without_effect():
    assert not ALWAYS_INERT.keys() & set(SETTING_KEYS)
