"""Plans, searches and diagnostics, put into words and pictures."""
