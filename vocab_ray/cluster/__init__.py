"""Everything that imports Ray. It is handed the functions to run."""
