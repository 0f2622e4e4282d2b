"""A served judge as the model of DeepEval's GEval metric.

Run `judge serve JUDGE`, then: python examples/deepeval_metric.py
"""

import os

from deepeval.metrics import GEval
from deepeval.models import LocalModel
from deepeval.test_case import LLMTestCase, SingleTurnParams

metric = GEval(
    name="Grounded",
    criteria="grounded",  # The name of a served rubric, or new criteria in your own words.
    evaluation_params=[
        SingleTurnParams.INPUT,
        SingleTurnParams.ACTUAL_OUTPUT,
        SingleTurnParams.RETRIEVAL_CONTEXT,
    ],
    model=LocalModel(
        model="judge",
        base_url="http://127.0.0.1:8000/v1",
        api_key=os.environ.get("JUDGESMITH_API_KEY", "none"),
    ),
)
test_case = LLMTestCase(
    input="Can I pay by bank transfer?",
    actual_output="No, we take cards and PayPal.",
    retrieval_context=["We accept cards and PayPal only."],
)
metric.measure(test_case)
print(metric.score, metric.reason)
