"""Measurements of tokenizers and models."""
