"""Removing and duplicating whole blocks."""
