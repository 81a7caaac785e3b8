"""Finding which channels are coupled, and checking a cut before it is made."""
