"""HF folders of tiny random models of every family, with tokenizers made on the spot that know all bytes."""

import json
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from mm_rl.demo.tiny_model import tiny_processor
from support.material import roughen, write_qwen

WITH_IMAGES = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "idefics3", "mistral3")
TEXT_ONLY = ("llama", "qwen2", "qwen3", "qwen3_moe")
FAMILIES = WITH_IMAGES + TEXT_ONLY
WITH_EXPERTS = tuple(name for name in FAMILIES if name.endswith("_moe"))

# Like the published text templates, it takes a message's content only as a string.
_TEXT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_IMAGE_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_STRETCH = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_TEXT_SIZES = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, **_STRETCH}},
    "qwen2": {"hidden_size": 128},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True},
}
_TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}


def write_family(name, folder, seed=0, vision=None, **config):
    """`config` replaces entries of the decoder's HF config, and `vision` those of the tower's."""
    if name == "qwen2_5_vl":
        return write_qwen(folder, seed, config.pop("tie_word_embeddings", False), vision, **config)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if name in TEXT_ONLY:
            model, processor = _text_model(name, config)
        elif name.startswith("qwen3_vl"):
            model, processor = _qwen3_vl(name, config, vision or {})
        elif name.startswith("qwen3_5"):
            model, processor = _qwen3_5(name, config, vision or {})
        else:
            model, processor = {"mistral3": _mistral3, "idefics3": _idefics3}[name](config, vision or {})
    roughen(model, seed)
    # By default transformers gives Mistral3's tensors names that only it reads.
    model.save_pretrained(folder, save_original_format=name != "mistral3")
    processor.save_pretrained(folder)
    if name == "qwen3_vl_moe":
        # The published files hold the experts transposed, and vLLM reads no others.
        saved = load_file(path := Path(folder) / "model.safetensors")
        save_file(saved | {key: saved[key].mT.contiguous() for key in saved if ".experts." in key}, path)
    if name.startswith("qwen3_5"):
        # The published files also hold a layer for multi-token prediction.
        saved = load_file(path := Path(folder) / "model.safetensors")
        save_file(saved | {"mtp.fc.weight": torch.ones(2, 4)}, path)
    if name == "mistral3" and not model.config.tie_word_embeddings:
        # The published config is silent on this, and transformers' default is wrong.
        saved = json.loads((path := Path(folder) / "config.json").read_text())
        del saved["tie_word_embeddings"], saved["text_config"]["tie_word_embeddings"]
        path.write_text(json.dumps(saved))
    return Path(folder)


def _tokenizer(*special):
    corpus = [["Find x.", "How many shapes are there?", "user", "assistant"]]
    tokenizer = hf.Qwen2Tokenizer().train_new_from_iterator(
        corpus, vocab_size=512, new_special_tokens=["<|im_start|>", "<|im_end|>", *special], show_progress=False
    )
    tokenizer.eos_token = "<|im_end|>"
    return tokenizer


def _decoder(tokenizer):
    """Heads have size 32, the least that vLLM takes, and are wider together than the model."""
    return {
        # Odd, so that TP needs padding, and beyond the tokenizer, as in the published models.
        "vocab_size": len(tokenizer) + 6 | 1,
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }


def _text_model(name, config):
    tokenizer = _tokenizer()
    tokenizer.chat_template = _TEXT_TEMPLATE
    sizes = _decoder(tokenizer) | _TEXT_SIZES[name] | config
    if name == "qwen2":
        del sizes["head_dim"]
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **sizes)), tokenizer


def _qwen3_vl(name, config, vision):
    """The decoder has a layer after DeepStack's last, since only later layers pass an image's tokens on to the text."""
    older = tiny_processor(["Find x.", "How many shapes are there?"])
    tokenizer, token = older.tokenizer, older.tokenizer.convert_tokens_to_ids
    # Unequal sections, and a base at which every frequency turns noticeably within an image.
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 5, 3], "mrope_interleaved": True}
    experts = _TEXT_SIZES["qwen3_moe"] if name in WITH_EXPERTS else {}
    text = _decoder(tokenizer) | {"num_hidden_layers": 3, "rope_parameters": rope} | experts | config
    tower = {"depth": 3, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "num_position_embeddings": 49}
    whole = hf.AutoConfig.for_model(
        name,
        text_config=text,
        vision_config=tower | {"deepstack_visual_indexes": [0, 1], "out_hidden_size": text["hidden_size"]} | vision,
        image_token_id=token("<|image_pad|>"),
        video_token_id=token("<|video_pad|>"),
        vision_start_token_id=token("<|vision_start|>"),
        vision_end_token_id=token("<|vision_end|>"),
        tie_word_embeddings=text["tie_word_embeddings"],
    )
    pixels = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    images = hf.Qwen2VLImageProcessor(size=dict(older.image_processor.size), **pixels)
    processor = hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(), chat_template=older.chat_template)
    return hf.AutoModelForImageTextToText.from_config(whole), processor


def _qwen3_5(name, config, vision):
    """A pipeline's second stage starts with another kind of layer than its first."""
    rope = {"rope_theta": 100.0, "mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
    text = {
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 64,
        "rope_parameters": {"rope_type": "default", **rope},
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
        "mamba_ssm_dtype": "float32",
        # <|endoftext|>, as in the published configs. It is not the token that ends a turn.
        "eos_token_id": 0,
        **({"shared_expert_intermediate_size": 80} if name in WITH_EXPERTS else {}),
    }
    text |= config
    text["layer_types"] = list(text["layer_types"])
    model, processor = _qwen3_vl(name, text, {"depth": 1, "num_heads": 4, "deepstack_visual_indexes": []} | vision)
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):
            # By default most heads forget within a few tokens, which would hide a lost state.
            parameter.data.uniform_(-5, -1)
    return model, processor


def _mistral3(config, vision):
    tokenizer = _tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    text = _decoder(tokenizer) | {"model_type": "mistral", "sliding_window": None} | config
    vision = _TOWER | {"model_type": "pixtral", "hidden_act": "silu", "patch_size": 14, "image_size": 224} | vision
    whole = hf.Mistral3Config(
        text_config=text,
        vision_config=vision,
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=text["tie_word_embeddings"],
    )
    images = hf.PixtralImageProcessor(size={"longest_edge": vision["image_size"]}, patch_size=14)
    template = _IMAGE_TEMPLATE.replace("IMAGE", "[IMG]")
    processor = hf.PixtralProcessor(images, tokenizer, patch_size=14, spatial_merge_size=2, chat_template=template)
    return hf.Mistral3ForConditionalGeneration(whole), processor


def _idefics3(config, vision):
    tokenizer = _tokenizer("<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>")
    text = _decoder(tokenizer) | {"model_type": "llama"} | config
    whole = hf.Idefics3Config(
        text_config=text,
        # Not a whole number of patches.
        vision_config=_TOWER | {"image_size": 134, "patch_size": 16} | vision,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=4,
        tie_word_embeddings=text["tie_word_embeddings"],
        pad_token_id=None,
    )
    sizes = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 134}}
    images = hf.Idefics3ImageProcessor(do_image_splitting=False, **sizes)
    template = _IMAGE_TEMPLATE.replace("IMAGE", "<image>")
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    return hf.Idefics3ForConditionalGeneration(whole), processor


def load_whole(folder, family):
    kind = hf.AutoModelForCausalLM if family in TEXT_ONLY else hf.AutoModelForImageTextToText
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model
