"""Sending an export to the Hugging Face Hub or the MLflow model registry, or converting it to GGUF."""
