"""Using a trained model. Keras is imported only for a model that needs it."""
