"""Scores, figures and the page of an offline evaluation."""
