"""Changes of layout and of copies, made before the merge, and the model that judges them."""
