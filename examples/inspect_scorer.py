"""A served judge as an Inspect AI scorer.

Run: inspect eval examples/inspect_scorer.py --model mockllm/model -T url=http://127.0.0.1:8000
"""

import anyio
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer, stderr

from judge_serve import Judge


@scorer(metrics=[accuracy(), stderr()])
def score_with_judge(url, rubric):
    # Inspect scores many samples at once, and the service merges them into batches.
    judge = Judge.load(url)

    async def score(state, target):
        row = {"input": state.input_text, "response": state.output.completion, "rubric": rubric}
        row["reference"] = list(target)
        [verdict] = await anyio.to_thread.run_sync(judge.run, [row])
        if verdict.label is None:
            return Score.unscored(explanation=verdict.error)
        value = CORRECT if verdict.label == "pass" else INCORRECT
        return Score(value=value, metadata=verdict.to_row())

    return score


@task
def returns_policy(url="http://127.0.0.1:8000"):
    samples = [Sample(input="How long do I have for a return?", target="30 days.")]
    return Task(dataset=samples, scorer=score_with_judge(url, "grounded"))
