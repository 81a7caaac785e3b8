"""The methods of `Workbench`, by topic. They only delegate."""
