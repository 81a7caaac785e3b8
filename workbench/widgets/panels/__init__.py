"""The tools of the screen. Every module here is imported, and each `Panel` with a `title` becomes one."""
