# Qwen3-VL-4B. The sizes are checked against the HF config; the other keys are defaults for a recipe.
text_decoder:
  num_layers: 36
  hidden_size: 2560
  ffn_hidden_size: 9728
  num_attention_heads: 32
  num_query_groups: 8
  kv_channels: 128
  vocab_size: 151936
  untie_embeddings_and_output_weights: false

image_encoder:
  vision_encoder:
    num_layers: 24
    hidden_size: 1024
    ffn_hidden_size: 4096
    num_attention_heads: 16
    patch_size: 16
    freeze: true
  vision_projector:
    input_size: 1024
    hidden_size: 2560
    freeze: true
