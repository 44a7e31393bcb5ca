"""Scores, their intervals, the judge and topic tags."""
