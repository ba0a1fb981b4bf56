"""Packing, losses and the training loop. Imports neither Ray nor, until ZeRO is used, DeepSpeed."""
