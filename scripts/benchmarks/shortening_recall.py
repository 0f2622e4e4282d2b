"""Measure how often a deciding sentence in 30,000 tokens is kept by shortening to 2,000 tokens.

python -m scripts.benchmarks.shortening_recall [TRIALS [MODEL]]
"""

import itertools
import sys

from judge_core.modeling.weights import Weights
from judge_core.prompts.renderer import Renderer
from judge_core.prompts.template import PromptTemplate
from tests.core.prompts.long_contexts import LANGUAGES, make_long_item

CONTEXT_TOKENS, MAX_TOKENS = 30_000, 2000

trial_count = int(sys.argv[1]) if len(sys.argv) > 1 else 200
weights = Weights.resolve(
    sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
)
renderer = Renderer.for_model(weights, PromptTemplate(), [], MAX_TOKENS, shorten=True)
for language in LANGUAGES:
    (sample,) = make_long_item(0, language, 100)[0].context
    sentence_count = 100 * CONTEXT_TOKENS // len(renderer.tokenizer.encode(sample))
    retained_count = 0
    for seed, chunked in zip(range(trial_count), itertools.cycle([False, True])):
        item, fact = make_long_item(seed, language, sentence_count, chunked)
        (prompt,) = renderer.encode_prompts([item])
        retained_count += prompt.shortened and fact in "".join(prompt.item.context)
    print(f"{language}: {retained_count} of {trial_count}", flush=True)
