"""Ways to have a model write, behind one interface."""
