# A scratch head for Qwen3-8B, with the engine on card 0 and the trainer on card 1:
#   HABANA_VISIBLE_MODULES=0,1 hpu-specdec train --with-decode \
#     --config examples/qwen3-8b-gaudi.yaml --prompts sharegpt.json --output qwen3-8b-head
# No card has run this, so the sizes are a starting point.
target: Qwen/Qwen3-8B
dtype: bfloat16
concurrency: 128
max_answer_tokens: 1024
temperature: 0.6
spool_mb: 16384 # A token takes 40 kB.
engine:
  max_model_len: 2048
  gpu_memory_utilization: 0.8

draft_vocab_size: 32000
trainer_card: 1
tokens: 50000000
epochs: 2
learning_rate: 0.002
batch_tokens: 16384
sync_steps: 50
pool_mb: 131072
