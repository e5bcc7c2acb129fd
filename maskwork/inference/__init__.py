"""Using a trained model: predictions, generation and embeddings."""
