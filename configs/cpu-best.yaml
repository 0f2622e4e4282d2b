# The largest CPU base model, however long it takes.
base: HuggingFaceTB/SmolLM3-3B
method: solve
