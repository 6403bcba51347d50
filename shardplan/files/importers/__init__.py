"""Translates other tools' configs into spec sections."""
