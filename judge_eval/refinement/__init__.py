"""Rubric refinement: an API model rewrites a rubric, and a held-out split validates the rewrite."""

from judge_eval.refinement.refiner import refine
from judge_eval.refinement.result import Refinement, Refinements

__all__ = ["Refinement", "Refinements", "refine"]
