# Qwen3-VL-30B-A3B. The sizes are checked against the HF config; the other keys are defaults for a recipe.
text_decoder:
  num_layers: 48
  hidden_size: 2048
  num_attention_heads: 32
  num_query_groups: 4
  kv_channels: 128
  vocab_size: 151936
  untie_embeddings_and_output_weights: true
  num_experts: 128
  moe_router_topk: 8
  moe_ffn_hidden_size: 768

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
    hidden_size: 2048
    freeze: true
