# The demo of video. `mm-rl demo --scenario video` first writes the model and the data into the run folder's demo/.
megatron_training:
  data_path: ${actor_config.save}/demo/train.parquet
  val_data_path: ${actor_config.save}/demo/val.parquet
  bf16: false
  global_batch_size: 32
  train_iters: 70
  eval_interval: 10

actor_config:
  load: ${actor_config.save}/demo/hf
  save: runs/demo_video
  freeze_vision_tower: false
  freeze_projector: false
  micro_batch_size: 64
  lr: 2e-4
  lr_decay_style: cosine
  lr_warmup_fraction: 0.03

rl_config:
  algorithm: grpo
  n_samples_per_prompt: 8
  mini_batch_size: 16
  max_prompt_length: 32
  # The frames' own size, which is one token for each pair.
  video_max_pixels: 784
  verifier_function: [acc_for_dapo]

generate_config:
  sampling_config:
    max_tokens: 8
