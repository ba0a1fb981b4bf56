"""Splitting pairs, generating summaries, and scoring them."""
