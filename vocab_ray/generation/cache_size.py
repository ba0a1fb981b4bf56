"""The size of a sequence's KV cache, from the model's configuration. Engines allocate more, in blocks or in advance."""

from typing import Any

from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer


def _count_values_per_token(config: Any) -> int:
    if rank := getattr(config, "kv_lora_rank", None):  # latent attention caches one compressed vector
        return rank + config.qk_rope_head_dim
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * head_size * (getattr(config, "num_key_value_heads", None) or config.num_attention_heads)


def count_cached_values(config: Any, token_count: int) -> int:
    """Count the keys' and values' elements. Recurrent state, which does not grow with the length, is excluded."""
    layers = zip(DynamicCache(config=config).layers, config.get_text_config().per_layer_config, strict=False)
    return sum(
        min(token_count, getattr(layer, "sliding_window", token_count)) * _count_values_per_token(layer_config)
        for layer, layer_config in layers
        if isinstance(layer, DynamicLayer)
    )
