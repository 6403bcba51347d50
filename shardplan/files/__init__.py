"""Reads and writes files: specs, plans, lock files, and other tools' configs."""
