"""A served judge as the model of MLflow's scorers.

Run `judge serve JUDGE`, then: python examples/mlflow_scorer.py
"""

import os

import mlflow
from mlflow.genai.scorers import Correctness, Guidelines

os.environ["OPENAI_BASE_URL"] = "http://127.0.0.1:8000/v1"
os.environ["OPENAI_API_KEY"] = os.environ.get("JUDGESMITH_API_KEY", "none")

rows = [
    {
        "inputs": {"question": "Can I pay by bank transfer?"},
        "outputs": "No, we take cards and PayPal.",
        "expectations": {"expected_response": "Only cards and PayPal are accepted."},
    }
]
scorers = [
    Correctness(model="openai:/judge/grounded"),
    Guidelines(name="polite", guidelines="The response is polite.", model="openai:/judge"),
]
print(mlflow.genai.evaluate(data=rows, scorers=scorers).metrics)
