"""Resumable offline runs from a table of items to a file of verdicts."""

from judge_serve.batch.ray_executor import RayConfig
from judge_serve.batch.runner import RunSummary, run

__all__ = ["RayConfig", "RunSummary", "run"]
