"""Learning rates by depth, and the parameter groups that carry them."""
