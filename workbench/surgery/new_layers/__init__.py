"""Making a new layer, describing it as data, and putting it in place. Several edits share this."""
