"""Short experiments on the model and its weights, which leave it as it was."""
