"""The acceptance check: whether an adapted model generates as well as its base."""
