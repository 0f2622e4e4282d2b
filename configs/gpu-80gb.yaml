# For one 80 GB GPU. Sized from the memory estimate; it has not been run on a GPU.
base: Qwen/Qwen3-4B-Instruct-2507
rank: 32
batch_tokens: 8192
