"""Keeping a model good without training: choosing units by their effect, refitting, and fresh norm statistics."""
