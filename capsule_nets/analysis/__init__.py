"""Scores, comparisons and pages."""
