"""Text fragments that several test modules build inputs from."""

GLUE = [" ", "  ", "\n", "\r\n", "\t", "\u00a0", "\u3000", ", ", ". ", "-", "'s", "(", ")", "5", "2024", "à", "\u0301"]
