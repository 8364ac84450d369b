"""Changes that make a kernel faster or make it fit, and the model that weighs them."""
