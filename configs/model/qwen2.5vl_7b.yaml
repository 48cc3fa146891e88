# Qwen2.5-VL-7B. The sizes are checked against the HF config; the other keys are defaults for a recipe.
text_decoder:
  num_layers: 28
  hidden_size: 3584
  ffn_hidden_size: 18944
  num_attention_heads: 28
  num_query_groups: 4
  vocab_size: 152064
  untie_embeddings_and_output_weights: true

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
    hidden_size: 3584
    freeze: true
