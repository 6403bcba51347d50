"""Runs recipes in the real peers and in shardplan, and compares their tokens, labels and losses."""
