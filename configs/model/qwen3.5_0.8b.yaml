# Qwen3.5-0.8B. The sizes are checked against the HF config; the other keys are defaults for a recipe.
text_decoder:
  num_layers: 24
  hidden_size: 1024
  ffn_hidden_size: 3584
  num_attention_heads: 8
  num_query_groups: 2
  kv_channels: 256
  linear_num_key_heads: 16
  linear_num_value_heads: 16
  vocab_size: 248320
  untie_embeddings_and_output_weights: false

image_encoder:
  vision_encoder:
    num_layers: 12
    hidden_size: 768
    ffn_hidden_size: 3072
    num_attention_heads: 12
    patch_size: 16
    freeze: true
  vision_projector:
    input_size: 768
    hidden_size: 1024
    freeze: true
