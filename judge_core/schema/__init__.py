"""Items, rubrics, verdicts and calibration."""
