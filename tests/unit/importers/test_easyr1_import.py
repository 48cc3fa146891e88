"""The expected values are worked out from the defaults in EasyR1's config classes."""

import pytest
from support.importing import imported, values_of

from mm_rl.data.readers.locate import open_rows
from mm_rl.errors import InputError

CONFIG = """
data: {train_files: org/set@train, val_files: org/set@test, prompt_key: problem, format_prompt: ask.jinja}
worker:
  actor:
    model:
      model_path: org/model
      lora: {rank: 0, exclude_modules: .*visual.*}
    optim: {lr: 2.0e-6}
    fsdp: {enable_full_shard: true}
  rollout: {n: 5, val_override_config: {temperature: 0.6}}
  reward: {reward_function: grade.py, reward_function_kwargs: {weight: 0.1, tag: "7"}}
trainer: {save_limit: -1, max_steps: null}
"""
ACTOR = "worker.actor."


def launched(folder, settings=""):
    """As in EasyR1's repository, the config's path starts at a folder above the script."""
    (folder / "examples").mkdir()
    (folder / "examples/base.yaml").write_text(CONFIG)
    (script := folder / "examples/run.sh").write_text(
        f"M=org/other\npython -m verl.trainer.main \\\n config=examples/base.yaml {ACTOR}model.model_path=$M {settings}"
    )
    return imported(script, folder)


def test_the_command_wins_over_the_file_and_that_over_easyr1s_defaults(tmp_path):
    result, config = launched(tmp_path)
    wanted = {
        "load": "org/other", "lr": 2e-6, "n_samples_per_prompt": 5, "global_batch_size": 512, "mini_batch_size": 256,
        "data_columns": {"prompt": "problem", "answer": "answer"}, "prompt_template": "ask.jinja", "max_tokens": 512,
        "min_pixels": 262144, "max_pixels": 4194304, "verifier_function": ["grade.py:main"], "train_epochs": 15,
        "reward_kl_coef": 1e-3, "reward_kl_penalty": "kl", "init_kl_coef": 0, "clip_ratio_c": 3, "lora_rank": 0,
        "freeze_vision_tower": False, "freeze_projector": False, "filter_groups_enable": False, "truncation": "drop",
        "keep_last_checkpoints": 0, "save": "checkpoints/easy_r1/demo", "reward_kwargs": {"weight": 0.1, "tag": "7"},
    }  # fmt: skip
    assert values_of(config, wanted) == wanted
    assert (config.loss.ratio_range, config.loss.aggregation, config.layout.ranks) == ((0.8, 1.3), "token-mean", 8)
    assert result.kind == "an EasyR1 script"


def test_a_config_alone_takes_overrides(tmp_path):
    _, config = imported(CONFIG, tmp_path, "trainer.max_steps=7")
    assert (config.model.weights, config.run.iterations) == ("org/model", 7)


TRANSLATIONS = {
    "dapo": (
        "algorithm.online_filtering=True algorithm.disable_kl=True data.mini_rollout_batch_size=128",
        {"filter_groups_enable": True, "filter_groups_train_batch_size": 512, "global_batch_size": 128,
         "filter_groups_max_batches": 20, "reward_kl_coef": 0, "init_kl_coef": 0},
    ),
    "gspo": (
        f"{ACTOR}loss_type=gspo_token {ACTOR}loss_avg_mode=seq {ACTOR}clip_ratio_low=3e-4",
        {"algorithm": "gspo", "loss_agg_mode": "seq-mean-token-mean", "clip_ratio_low": 3e-4, "clip_ratio_high": 0.3},
    ),
    "kl in the loss": ("algorithm.use_kl_loss=true", {"init_kl_coef": 1e-3, "kl_penalty": "kl", "reward_kl_coef": 0}),
    "lora": (
        f"{ACTOR}model.lora.rank=8 {ACTOR}model.lora.target_modules=q_proj,v_proj",
        {"lora_rank": 8, "lora_alpha": 64, "lora_target_modules": ["q_proj", "v_proj"], "freeze_vision_tower": True},
    ),
    "schedule": (
        f"{ACTOR}optim.lr_scheduler_type=cosine {ACTOR}optim.min_lr_ratio=0.5 {ACTOR}optim.lr_warmup_steps=0 "
        f"{ACTOR}optim.lr_warmup_ratio=0.1",
        {"lr_decay_style": "cosine", "min_lr": 1e-6, "lr_warmup_fraction": 0},
    ),
    "a map is merged": (
        """worker.reward.reward_function_kwargs='{"limit":20,"weight":1.0}'""",
        {"reward_kwargs": {"weight": 1.0, "tag": "7", "limit": 20}},
    ),
    "null is not the default": (
        "data.max_pixels=null data.filter_overlong_prompts=false", {"max_pixels": None, "truncation": "right"}
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TRANSLATIONS)
def test_translations(name, tmp_path):
    settings, wanted = TRANSLATIONS[name]
    assert values_of(launched(tmp_path, settings)[1], wanted) == wanted


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        (f"{ACTOR}loss_type=cispo", {"policy_loss": "cispo", "clip_ratio_low": 0.2, "clip_ratio_high": 0.3}),
        (f"{ACTOR}loss_type=sapo {ACTOR}tau_negative=2", {"tau_neg": 2, "loss_agg_mode": "token-mean"}),
        ("algorithm.adv_estimator=gae worker.critic.optim.lr=3e-5", {"critic_config.lr": 3e-5, "lr": 2e-6}),
        ("data.video_fps=4 data.max_pixels=500000", {"video_fps": 4, "video_max_pixels": 500000}),
        ("worker.rollout.val_override_config.n=8", {"generate_config.val_sampling_config.n": 8}),
    ],
)
def test_algorithms_video_and_validation(settings, wanted, tmp_path):
    assert values_of(launched(tmp_path, settings)[1], wanted) == wanted


def test_every_key_that_would_train_another_job_is_named_at_once(tmp_path):
    settings = (
        f"{ACTOR}loss_type=other algorithm.adv_estimator=remax algorithm.filter_low=0.3 algorithm.kl_type=adaptive "
        f"data.override_chat_template=t.jinja trainer.load_checkpoint_path=old {ACTOR}model.override_config.layers=2 "
        f"worker.reward.skip_special_tokens=false {ACTOR}fsdp.torch_dtype=fp16 {ACTOR}clip_ratoi=1 data.other=2"
    )
    with pytest.raises(InputError) as refusal:
        launched(tmp_path, f"algorithm.online_filtering=true {settings}")
    named = {line.split()[0] for line in str(refusal.value).splitlines()[1:]}
    assert named == {setting.partition("=")[0] for setting in settings.split()}


def test_a_config_that_is_not_found_is_never_replaced_by_defaults(tmp_path):
    with pytest.raises(InputError, match=r"its config absent\.yaml is not found"):
        launched(tmp_path, "config=absent.yaml")


def test_image_paths_start_in_image_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, name in (("rows", "train.jsonl"), ("images", "a.png")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_text('{"problem": "<image>How many?", "answer": "1", "images": ["a.png"]}')
    _, config = launched(tmp_path, "data.image_dir=images data.format_prompt=null")
    assert list(open_rows("rows/train.jsonl", config.data)[0].images) == [tmp_path / "images/a.png"]
