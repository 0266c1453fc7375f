"""Paired comparisons of models: audits and diffs."""
