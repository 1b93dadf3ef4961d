"""Planning a recipe, and fitting a network to it."""
