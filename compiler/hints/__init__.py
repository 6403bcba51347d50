"""Hints that depend on the whole job. Each change that they name is made to the spec and compiled first."""
