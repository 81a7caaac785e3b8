"""The editor, its history, recipes and generated code."""
