# Qwen2.5-VL-3B. The sizes are checked against the HF config; the other keys are defaults for a recipe.
text_decoder:
  num_layers: 36
  hidden_size: 2048
  ffn_hidden_size: 11008
  num_attention_heads: 16
  num_query_groups: 2
  vocab_size: 151936
  untie_embeddings_and_output_weights: false

image_encoder:
  vision_encoder:
    num_layers: 32
    hidden_size: 1280
    ffn_hidden_size: 3420
    num_attention_heads: 16
    patch_size: 14
    freeze: true
  vision_projector:
    input_size: 1280
    hidden_size: 2048
    freeze: true
