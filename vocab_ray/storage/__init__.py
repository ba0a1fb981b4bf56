"""Local and remote files: atomic writes, output directories, the stage cache and model downloads."""
