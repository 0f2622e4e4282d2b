# For one 24 GB GPU. Sized from the memory estimate; it has not been run on a GPU.
base: Qwen/Qwen3-4B-Instruct-2507
batch_tokens: 4096
activation_checkpointing: true
