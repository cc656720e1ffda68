"""Load a trained model, and predict, evaluate, ensemble or export with it."""
