# Qwen3.5-27B. The sizes are checked against the HF config; the other keys are defaults for a recipe.
text_decoder:
  num_layers: 64
  hidden_size: 5120
  ffn_hidden_size: 17408
  num_attention_heads: 24
  num_query_groups: 4
  kv_channels: 256
  linear_num_key_heads: 16
  linear_num_value_heads: 48
  vocab_size: 248320
  untie_embeddings_and_output_weights: true

image_encoder:
  vision_encoder:
    num_layers: 27
    hidden_size: 1152
    ffn_hidden_size: 4304
    num_attention_heads: 16
    patch_size: 16
    freeze: true
  vision_projector:
    input_size: 1152
    hidden_size: 5120
    freeze: true
