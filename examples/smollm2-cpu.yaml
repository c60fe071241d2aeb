# A scratch head for SmolLM2-135M-Instruct, on two cores:
#   HPU_SPECDEC_DEVICE=cpu hpu-specdec train --with-decode --config examples/smollm2-cpu.yaml --output my-head
target: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
concurrency: 8
max_answer_tokens: 256
tokens: 673000
epochs: 3
sync_steps: 8

# Wide heads and slow rotation let the head find and copy what it has seen before.
draft_vocab_size: 10752
head:
  num_attention_heads: 6
  num_key_value_heads: 3
  head_dim: 128
  rope_theta: 10000000
