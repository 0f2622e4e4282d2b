"""Selection of the confidence thresholds at which a cascade escalates to its second judge."""

from judge_eval.cascades.guarantee import CascadeGoal, CascadeOutcomes, choose_threshold
from judge_eval.cascades.planner import CascadePlan, choose_cascade

__all__ = ["CascadeGoal", "CascadeOutcomes", "CascadePlan", "choose_cascade", "choose_threshold"]
