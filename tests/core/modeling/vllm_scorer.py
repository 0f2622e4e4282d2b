"""Score prompts on several models with vLLM's Python interface, importing vLLM only once.

It runs in vLLM's environment: `python vllm_scorer.py CASES.json RESULTS.json`.
"""

import gc
import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory


def compute_logprobs(model, prompts, label_ids, dtype):
    engine = LLM(
        model,
        dtype=dtype,
        max_model_len=1024,
        max_num_batched_tokens=1024,
        max_num_seqs=4,
        kv_cache_memory_bytes=1 << 26,
        enforce_eager=True,
        language_model_only=True,
    )
    parameters = SamplingParams(max_tokens=1, temperature=0, logprob_token_ids=label_ids)
    outputs = engine.generate([{"prompt_token_ids": tokens} for tokens in prompts], parameters)
    rows = [output.outputs[0].logprobs[0] for output in outputs]
    return [[row[token].logprob for token in label_ids] for row in rows]


if __name__ == "__main__":
    results = {}
    for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
        try:
            results[name] = compute_logprobs(**case)
        except Exception as error:
            results[name] = repr(error)
        gc.collect()
        cleanup_dist_env_and_memory()
        Path(sys.argv[2]).write_text(json.dumps(results))
