"""Adapting, fine-tuning, auditing and serving a model, composed from stages."""
