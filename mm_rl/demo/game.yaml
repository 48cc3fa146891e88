# The demo of an environment. `mm-rl demo --scenario game` first writes model, rows and game into the run folder's demo/.
megatron_training:
  data_path: ${actor_config.save}/demo/train.jsonl
  val_data_path: ${actor_config.save}/demo/val.jsonl
  bf16: false
  global_batch_size: 32
  train_iters: 60
  eval_interval: 10

actor_config:
  load: ${actor_config.save}/demo/hf
  save: runs/demo_game
  freeze_vision_tower: false
  freeze_projector: false
  micro_batch_size: 64
  lr: 2e-4
  lr_decay_style: cosine
  lr_warmup_fraction: 0.03

rl_config:
  algorithm: grpo
  n_samples_per_prompt: 4
  mini_batch_size: 8
  max_prompt_length: 32
  guarantee_order: true

agent_config:
  environment: ${actor_config.save}/demo/rooms.py:Rooms
  max_turns: 3
  max_turn_tokens: 2
  max_parallel_episodes: 128

generate_config:
  sampling_config:
    max_tokens: 48
