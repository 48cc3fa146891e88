"""Very small HF folders made by transformers, and reading weights back without mm_rl's readers."""

import json

import torch
import transformers as hf
from safetensors.torch import load_file, save_file


def small_model(family="qwen2_5_vl", *, layers=2, kv_heads=2, queries=2, ffn=12, vocabulary=21, tied=False, tower=2):
    """`queries` is the query heads per key/value head. Every head has size 8, and the tower has 4 heads."""
    heads = kv_heads * queries
    text = {
        "vocab_size": vocabulary,
        "hidden_size": 8 * heads,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    vision = {"hidden_size": 32, "intermediate_size": ffn + 4, "patch_size": 2}
    shared = {"text_config": text, "vision_config": vision, "image_token_id": 1, "tie_word_embeddings": tied}
    if family == "qwen2_5_vl":
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 1, 1]}
        vision |= {"depth": tower, "num_heads": 4, "out_hidden_size": 8 * heads, "fullatt_block_indexes": [0]}
        config = hf.Qwen2_5_VLConfig(**shared, video_token_id=2, vision_start_token_id=3)
    else:
        text["model_type"] = "llama"
        vision |= {"num_hidden_layers": tower, "num_attention_heads": 4, "image_size": 8}
        config = hf.Idefics3Config(**shared, pad_token_id=0)
    model = hf.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(std=0.3, generator=generator)
    return model


def published_state(model):
    """As on the hub. transformers uses other names in memory, and still others when it saves."""
    return {
        name.replace("model.visual.", "visual.").replace("model.language_model.", "model."): tensor
        for name, tensor in model.named_parameters()
    }


def write_small_model(folder, **sizes):
    model = small_model(**sizes)
    model.config.save_pretrained(folder)
    save_file(published_state(model), folder / "model.safetensors")
    return folder


def hf_state(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def rank_file(folder, rank):
    return folder / "release" / f"mp_rank_{rank}" / "model_optim_rng.pt"


def rank_state(folder, rank):
    return torch.load(rank_file(folder, rank), weights_only=True)["model"]


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert found[name].contiguous().view(torch.uint8).equal(tensor.contiguous().view(torch.uint8)), name


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
