"""Starts, watches and stops ranks, and writes the scripts that do so on a cluster."""
