# A closed-form fit of a small model, which takes a few minutes on the sample with two cores.
base: HuggingFaceTB/SmolLM2-360M-Instruct
method: solve
