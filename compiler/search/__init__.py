"""Ranks the ways to run a job by predicted step time, among those that fit."""
