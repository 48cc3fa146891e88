# Qwen2.5-VL-32B. The sizes are checked against the HF config; the other keys are defaults for a recipe.
text_decoder:
  num_layers: 64
  hidden_size: 5120
  ffn_hidden_size: 27648
  num_attention_heads: 40
  num_query_groups: 8
  vocab_size: 152064
  untie_embeddings_and_output_weights: true
  recompute_granularity: full
  recompute_method: uniform
  recompute_num_layers: 1

image_encoder:
  vision_encoder:
    num_layers: 32
    hidden_size: 1280
    ffn_hidden_size: 3456
    num_attention_heads: 16
    patch_size: 14
    freeze: true
  vision_projector:
    input_size: 1280
    hidden_size: 5120
    freeze: true
