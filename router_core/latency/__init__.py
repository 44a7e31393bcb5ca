"""Measure how much time routing adds."""
