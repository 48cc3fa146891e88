"""MindSpeed-MM's recipe file, with only paths and sizes overridden, on Geometry3K with the real tokenizer."""

import json

import pytest
import torch
import transformers
from PIL import Image
from support.material import reference
from support.runs import column, exported

import mm_rl
from mm_rl.checkpoint.convert import hf_tensors, write_megatron
from mm_rl.checkpoint.formats import open_weights
from mm_rl.demo.tiny_model import tiny_qwen, train_format
from mm_rl.models.assets import Assets


def question(row):
    choices = "\n".join(f"{letter}. {choice}" for letter, choice in zip("ABCD", row["choices"], strict=True))
    return f"{row['problem']}\n{choices}\nEnd with the line `Answer: <letter>`."


@pytest.mark.slow
def test_it_trains_on_geometry3k(on_shared_workers, tmp_path):
    geometry, published = reference("data/geometry3k"), reference("data/model-configs/Qwen2.5-VL-7B-Instruct")
    rows = [json.loads(line) for line in (geometry / "train.jsonl").read_text().splitlines()]
    records = (
        {"problem": question(r), "answer": r["answer_letter"], "images": [str(geometry / r["image"])]} for r in rows
    )
    (tmp_path / "letters.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))

    processor = transformers.AutoProcessor.from_pretrained(published)
    narrow = {"vocab_size": 152064, "hidden_size": 64, "num_attention_heads": 2}
    model = tiny_qwen(processor.tokenizer, seed=0, text=narrow)
    prompts = [(Image.open(geometry / row["image"]).convert("RGB"), question(row)) for row in rows[:40]]
    train_format(model, processor, prompts, [f"Answer: {letter}" for letter in "ABCD"], steps=40, lr=0.08)
    model.to(torch.bfloat16).save_pretrained(tmp_path / "hf")
    processor.save_pretrained(tmp_path / "hf")
    assets = Assets(tmp_path / "hf", tmp_path / "hf")
    write_megatron(tmp_path / "hf", assets, tmp_path / "megatron", 2, [2])
    frozen_tower = {"text_decoder": {"num_layers": 2}, "image_encoder": {"vision_encoder": {"freeze": True}}}
    (tmp_path / "narrow.json").write_text(json.dumps(frozen_tower))

    paths = {
        "model": "narrow.json",
        "megatron_training.tokenizer_name_or_path": "hf",
        "megatron_training.data_path": "letters.jsonl",
        "actor_config.load": "megatron",
        "actor_config.save": "run",
    }
    sizes = """megatron_training.train_iters=3 megatron_training.global_batch_size=8
        actor_config.tensor_model_parallel_size=2 rl_config.actor_resource.num_npus=2 rl_config.mini_batch_size=4
        rl_config.filter_groups_train_batch_size=8 rl_config.rollout_max_tokens=16 rl_config.overlong_buffer=4
        generate_config.sampling_config.max_tokens=16"""
    overrides = [*(f"{key}={tmp_path / name}" for key, name in paths.items()), *sizes.split()]
    on_shared_workers()
    run = mm_rl.train(mm_rl.load_config(reference("recipes/mindspeed_dapo_qwen25vl_7b.yaml"), overrides)).folder

    print({name: column(run, name) for name in ("train/accuracy", "filter/keep_rate", "rollout/logprob_gap_mean")})
    assert column(run, "filter/kept") == [8, 8, 8]
    assert column(run, "train/optimizer_steps") == [2, 4, 6]
    assert all(0.05 < accuracy < 0.5 for accuracy in column(run, "train/accuracy"))
    assert min(column(run, "prompt_length/mean")) > 100
    before = dict(hf_tensors(open_weights(tmp_path / "hf", assets.architecture), assets.architecture))
    moved = {name for name, tensor in exported(run).items() if not torch.equal(tensor, before[name])}
    assert {"model.layers.0.self_attn.q_proj.weight", "visual.merger.mlp.0.weight"} <= moved
    assert not any(name.startswith("visual.blocks") for name in moved)
