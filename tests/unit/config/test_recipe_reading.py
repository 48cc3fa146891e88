import json
import subprocess
import sys

import pytest
import yaml
from support.in_process import output_of, refusal_of
from support.published_sizes import write_published_config

from mm_rl import InputError, load_config
from mm_rl.config.evaluating import evaluation_config
from mm_rl.config.inert import keys_without_effect
from mm_rl.config.loading import recipe_yaml
from mm_rl.config.resuming import check_resumable

RECIPE = """\
megatron_training:
  data_path: rows.jsonl
  lr: 5e-6
actor_config:
  load: hf
rl_config:
  actor_resource: {num_npus: 8}
"""


@pytest.fixture(autouse=True)
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_published_config(tmp_path / "hf", "7b")
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return tmp_path / "recipe.yaml"


def load(*overrides):
    return load_config("recipe.yaml", overrides)


def test_actor_config_wins_over_megatron_training_and_overrides_over_both(recipe):
    assert load().optimizer.lr == 5e-6
    recipe.write_text("actor_config: {load: hf, lr: 2e-6}\nmegatron_training: {lr: 5e-6}")
    assert load().optimizer.lr == 2e-6
    assert load("actor_config.lr=1", "+megatron_training.lr=3e-6").optimizer.lr == 3e-6
    assert load("actor_config.lr=null").optimizer.lr == 1e-6


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("rl_config.verifier_function=[geo3k, format]", ["geo3k", "format"]),
        ("rl_config.use_wandb=true", True),
        ("generate_config.sampling_config.top_k=-1", -1),
        ("megatron_training.split=90,10,0", "90,10,0"),
        ("megatron_training.data_path=a.jsonl", [{"path": "a.jsonl", "weight": None}]),
        ("megatron_training.data_path=[{path: a, weight: 3}]", [{"path": "a", "weight": 3}]),
        ("megatron_training.val_data_path=a.jsonl", {"val": "a.jsonl"}),
        ("actor_config.save=2025_01", "2025_01"),
        ("actor_config.save=runs/lr=${actor_config.lr}", "runs/lr=5e-06"),
        ("megatron_training.system_prompt=Count the # of dots. Answer: N", "Count the # of dots. Answer: N"),
        ("megatron_training.system_prompt=no", "no"),
        ('megatron_training.system_prompt="Two\\nlines"', "Two\nlines"),
        ("megatron_training.system_prompt=null", None),
        ("megatron_training.system_prompt=", None),
        (r"megatron_training.prompt_template={prompt} Use \boxed{}.", r"{prompt} Use \boxed{}."),
        (r"megatron_training.prompt_template={prompt} \${x}", "{prompt} ${x}"),
    ],
)
def test_override_values(override, value):
    assert load(override).by_key()[override.partition("=")[0]] == value


def test_an_override_changes_one_entry_of_a_section_or_map():
    sampling = load("generate_config.sampling_config.top_k=5", "generate_config.sampling_config={top_p: 0.5}").sampling
    assert (sampling.top_k, sampling.top_p) == (5, 0.5)
    routes = "rl_config.verifier_routes"
    config = load(f"{routes}={{a: gsm8k, b: gsm8k}}", f"{routes}.owner/set-1.5=geo3k", f"{routes}.a=null")
    assert config.reward.routes == {"b": "gsm8k", "owner/set-1.5": "geo3k"}


def test_references_to_the_environment_and_paths_from_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("STEPS", "7")
    assert load("megatron_training.train_iters=${oc.env:STEPS}").run.iterations == 7
    (tmp_path / "model.yaml").write_text("text_decoder: {num_layers: 28}")
    # The config beside the weights wins over that of the tokenizer's folder.
    write_published_config(tmp_path / "small", "3b")
    paths = ("model=~/model.yaml", "actor_config.load=~/hf", "megatron_training.tokenizer_name_or_path=~/small")
    assert json.loads(output_of("plan", "~/recipe.yaml", *paths, "--json"))["parameters"] == 8_292_166_656


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows(recipe, encoding):
    recipe.write_text(RECIPE.replace("rows", "数据"), encoding, newline="\r\n")
    assert load().data.files[0].path == "数据.jsonl"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("rl_config.clip_ratio_hihg=0.3", "Did you mean rl_config.clip_ratio_high?"),
        ("rl_config.lr=1e-6", "Did you mean actor_config.lr?"),
        ("max_tokens=8", "Did you mean generate_config.sampling_config.max_tokens?"),
        ("rl_config.actor_resource=8", "is a section"),
        ("actor_config.lr", "has no value. Write it as section.key=value"),
        ("actor_config.lr=[1", "not valid YAML"),
        ("actor_config.save=???", "actor_config.save in recipe.yaml is ???. Give it a value"),
        ("actor_config.lr=fast", "actor_config.lr is 'fast'"),
        ("actor_config.lr=.nan", "finite"),
        ("actor_config.clip_grad=true", "actor_config.clip_grad is true, but is not a switch"),
        ("actor_config.save=${actor_config.nowhere}", "actor_config.save in recipe.yaml has no value"),
        ("megatron_training.system_prompt=${", r"write \${"),
        ("actor_config.lr_decay_style=step", "'constant', 'linear', 'cosine'"),
        ("rl_config.n_samples_per_prompt=1", "n_samples_per_prompt must be at least 2"),
        ("rl_config.verifier_function=geo3k", "a list in brackets"),
        ("rl_config.verifier_function=[geo3K]", "Did you mean 'geo3k'?"),
        ("megatron_training.split=0,100", "the first above 0"),
        ("megatron_training.val_data_path=a megatron_training.val_data_path.b=b", "not a map"),
        ("rl_config.adv_estimator=rlo", "or write file.py:function; perhaps rloo"),
        ("megatron_training.stage=ray_ppo rl_config.adv_estimator=rloo", "ray_ppo trains a critic"),
        ("megatron_training.hidden_dropout=0.1", "Set it to 0"),
        ("rl_config.rule_reward=false", "Set it to true"),
        ("generate_config.infer_pipeline_parallel_size=2", "no pipeline stages"),
        ("actor_config.tensor_model_parallel_size=3", "num_npus (8) must be a multiple of"),
        ("generate_config.infer_tensor_parallel_size=3", "infer_tensor_parallel_size (3)"),
        ("actor_config.tensor_model_parallel_size=8", "Choose from [1, 2, 4]"),
        ("generate_config.infer_tensor_parallel_size=8", "28 attention heads"),
        ("actor_config.pipeline_model_parallel_size=2 actor_config.pipeline_num_layers=[14,15]", "sum to 28"),
        ("actor_config.recompute_granularity=full actor_config.recompute_num_layers=3", "must divide each stage"),
        ("generate_config.max_model_len=2047", "at least max_prompt_length + max_tokens (2048)"),
        ("generate_config.max_num_batched_tokens=128", "at least max_num_seqs (256)"),
        ("rl_config.use_dynamic_bsz=true rl_config.update_max_packing_token_size=2047", "(2047) must be at least"),
        ("rl_config.overlong_buffer_enable=true rl_config.overlong_buffer=1024", "must be below max_tokens"),
        ("rl_config.overlong_buffer_enable=true rl_config.rollout_max_tokens=2048", "must equal"),
        ("rl_config.min_pixels=9 rl_config.max_pixels=8", "must not exceed max_pixels"),
        ("rl_config.mini_batch_size=33", "must not exceed the 32 prompts"),
        ("rl_config.verifier_weight=[1,2]", "one weight for each"),
        ("rl_config.filter_groups_metric=geo3k", "must be one of ['acc_for_dapo']"),
        ("rl_config.clip_ratio_low=0.3", "must not exceed clip_ratio_high"),
        ("actor_config.lr_decay_style=cosine actor_config.min_lr=1", "must not exceed lr"),
        ("megatron_training.data_path=[a,{path:\tb,weight:\t1}]", "to some files only"),
        ("megatron_training.split=9,1 megatron_training.val_data_path.valid=a", "another name"),
        ("actor_config.load=null", "names no model"),
        ("actor_config.load=hf/absent", "actor_config.load: hf/absent is not a folder"),
        ("actor_config.load=.", "No config.json in ."),
        ("megatron_training.tokenizer_name_or_path=absent", "tokenizer_name_or_path: absent is not a folder"),
        ("model=absent.json", "Cannot read the model file (the key `model`) absent.json"),
    ],
)
def test_a_wrong_setting_gets_one_line(overrides, message):
    refusal = refusal_of("plan", "recipe.yaml", *(part.replace("\t", " ") for part in overrides.split(" ")))
    assert message in refusal
    assert refusal.count("\n") == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"rl_confg:\n  epochs: 1", "Unknown key rl_confg in recipe.yaml. Did you mean rl_config?"),
        (b"rl_config:\n  epochs: 1\n  epochs: 2", "duplicate key epochs"),
        (b"rl_config:\n\tepochs: 1", "at line 2, column 1. Indent with spaces"),
        ("rl_config:\n  epochs:\u00a01\n  gamma: 1".encode(), "no-break spaces"),
        (b"```yaml\nrl_config:\n```", "Remove the ``` lines"),
        (b"rl_config:\n  epochs:1", "is a section"),
        (b"- rl_config", "not a list"),
        (b"", "names no model"),
        ("# 模型\nmodel: a".encode("gbk"), "as UTF-8"),
        (b"megatron_training:\n  system_prompt: Find ${\\frac{a}{b}}$", r"write \${"),
        (b"model: !!python/object/apply:print [1]", "not valid YAML"),
    ],
)
def test_a_wrong_file(recipe, content, message):
    recipe.write_bytes(content)
    assert message in refusal_of("plan", "recipe.yaml")


def test_training_refuses_missing_files_before_it_writes_anything(qwen, tmp_path):
    assert "Cannot read the recipe absent.yaml" in refusal_of("train", "absent.yaml")
    assert "rows.jsonl" in refusal_of("train", "recipe.yaml", f"actor_config.load={qwen()}")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("key", "value", "switch_on"),
    [
        ("rl_config.kl_penalty", "mse", "rl_config.init_kl_coef=0.1"),
        ("rl_config.clip_ratio", 0.1, "rl_config.clip_higher_enable=false"),
        ("rl_config.overlong_buffer", 8, "rl_config.overlong_buffer_enable=true"),
        ("rl_config.update_max_packing_token_size", 4096, "rl_config.use_dynamic_bsz=true"),
        ("actor_config.min_lr", 1e-7, "actor_config.lr_decay_style=cosine"),
        ("megatron_training.seq_length", 64, "rl_config.is_multimodal=false"),
        ("megatron_training.sequence_parallel", True, "actor_config.tensor_model_parallel_size=2"),
    ],
)
def test_a_key_is_listed_without_effect_only_while_its_feature_is_off(key, value, switch_on):
    assert list(keys_without_effect(load(f"{key}={value}"))) == [key]
    assert keys_without_effect(load(f"{key}={value}", switch_on)) == {}


@pytest.mark.parametrize("text", ["1e-6", "null", "yes", "007", r"\boxed{} ${x} \${y} \\${z}", "两行\n # "])
def test_the_saved_config_loads_to_the_same_settings(tmp_path, text):
    config = load(
        "megatron_training.data_path=[{path: a, weight: 3}, {path: b, weight: 1}]",
        "rl_config.verifier_routes.a.b=geo3k",
        "actor_config.pipeline_num_layers=[28]",
        "rl_config.gamma=0.5",
    )
    config = config.model_copy(update={"data": config.data.model_copy(update={"system_prompt": text})})
    (tmp_path / "config.yaml").write_text(recipe_yaml(config), "utf-8")
    again = load_config("config.yaml")
    assert again.by_key() == config.by_key()
    assert again.given["rl_config.gamma"] == 0.5


def test_what_may_change_on_resume():
    saved = json.loads(json.dumps(load().by_key()))
    allowed = ("actor_config.lr=1e-5", "megatron_training.train_iters=500", "megatron_training.data_path=b")
    check_resumable(load(*allowed, "actor_config.tensor_model_parallel_size=2", "actor_config.load=moved"), saved)

    with pytest.raises(InputError) as refused:
        check_resumable(load(*allowed, "rl_config.n_samples_per_prompt=4", "megatron_training.seed=1"), saved)
    assert str(refused.value).splitlines()[1:-1] == [
        "  rl_config.n_samples_per_prompt: 8 then, 4 now",
        "  megatron_training.seed: 1234 then, 1 now",
    ]


def test_the_reference_model_may_not_change_on_resume():
    saved = load("rl_config.init_kl_coef=0.1").by_key()
    with pytest.raises(InputError, match=r"actor_config\.load: hf then, other now"):
        check_resumable(load("rl_config.init_kl_coef=0.1", "actor_config.load=other"), saved)


def test_evaluation_drops_the_trainers_layout_and_data(tmp_path):
    recipe = yaml.safe_load(RECIPE) | {"actor_config": {"load": "hf", "tensor_model_parallel_size": 4}}
    config = evaluation_config(recipe, tmp_path, ["test.jsonl"], "geo3k", ["rl_config.actor_resource.num_npus=1"])
    assert (config.model.weights, config.layout.tp, config.data.files) == (str(tmp_path), 1, ())
    assert (config.data.validation_sets, config.reward.verifiers) == ({"test.jsonl": "test.jsonl"}, ("geo3k",))


@pytest.mark.parametrize("arguments", [["--help"], ["plan", "recipe.yaml"]])
def test_quick_commands_import_nothing_heavy(arguments):
    ended = subprocess.run([sys.executable, "-Ximporttime", "-m", "mm_rl", *arguments], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert ended.returncode == 0
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "vllm", "ray", "megatron"}
