"""Parse the command line, call the command, print the result."""
