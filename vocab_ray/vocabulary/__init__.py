"""Counting, choosing, editing and checking tokenizers, without torch."""
