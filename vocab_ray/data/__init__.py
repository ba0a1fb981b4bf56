"""Users' files in, Arrow out."""
