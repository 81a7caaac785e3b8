"""Rebuilding a model from its parts: assembling, tapping, inserting, factorising, adapting and checkpointing."""
