"""`slim(only="experts")`: removing whole experts, with their rows of the router."""
