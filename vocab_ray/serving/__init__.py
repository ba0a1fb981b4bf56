"""The HTTP application and the batching loop around an engine. Ray Serve only deploys them."""
