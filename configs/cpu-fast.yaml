# The smallest base model, with a closed-form fit: one forward pass and no gradient steps.
base: HuggingFaceTB/SmolLM2-135M-Instruct
method: solve
