"""The tabs of the screen. Every module here is imported, and each `Panel` with a `title` becomes a tab."""
