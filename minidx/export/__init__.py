"""Taking a model to other tools, and taking weights from them."""
