"""Least-squares solvers that choose zeros, units and heads, and refit what remains."""
