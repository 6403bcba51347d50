"""Takes a spec or a plan file through every check, and reports the result."""
