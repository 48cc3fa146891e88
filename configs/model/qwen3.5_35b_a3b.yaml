# Qwen3.5-35B-A3B. The sizes are checked against the HF config; the other keys are defaults for a recipe.
text_decoder:
  num_layers: 40
  hidden_size: 2048
  num_attention_heads: 16
  num_query_groups: 2
  kv_channels: 256
  linear_num_key_heads: 16
  linear_num_value_heads: 32
  vocab_size: 248320
  untie_embeddings_and_output_weights: true
  num_experts: 256
  moe_router_topk: 8
  moe_ffn_hidden_size: 512
  moe_shared_expert_intermediate_size: 512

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
