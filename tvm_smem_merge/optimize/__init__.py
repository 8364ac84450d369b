"""Changes that make a kernel faster, and the model that weighs them."""
