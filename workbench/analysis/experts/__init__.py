"""Mixtures of experts: what belongs to each expert, how tokens are routed, and how much each expert matters."""
