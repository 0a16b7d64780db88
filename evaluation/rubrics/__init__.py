"""Rubrics: criteria that say what a right answer is, and the scoring, fitting and calibration of them."""
