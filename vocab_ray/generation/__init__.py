"""Text generation with any model: prompt encoding, engines and the output cache."""
