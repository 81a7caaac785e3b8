"""What is known of other libraries' models. None of those libraries is imported until one of its models appears."""
