"""Tasks, prompts, demonstrations, rubrics, rating sheets and split selection."""
