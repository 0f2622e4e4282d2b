"""Adapters for the default grading prompts of DeepEval, promptfoo and MLflow."""
