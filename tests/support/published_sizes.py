"""HF configs with the sizes of the published Qwen2.5-VL models, in the flat form that they are published in."""

import json

_DECODER = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_SIZES = {
    "3b": ((36, 2048, 11008, 16, 2), 151936, True, 3420),
    "7b": ((28, 3584, 18944, 28, 4), 152064, False, 3420),
    "32b": ((64, 5120, 27648, 40, 8), 152064, False, 3456),
}


def write_published_config(folder, size):
    decoder, vocabulary, tied, tower_ffn = _SIZES[size]
    config = {
        "model_type": "qwen2_5_vl",
        **dict(zip(_DECODER, decoder, strict=True)),
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_config": {"hidden_size": 1280, "intermediate_size": tower_ffn, "out_hidden_size": decoder[1]},
    }
    config["vision_config"]["tokens_per_second"] = 2
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
