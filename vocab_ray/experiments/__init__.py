"""Whole experiments from a recipe."""
