"""Model weights: under-trained tokens, embedding rows and export."""
