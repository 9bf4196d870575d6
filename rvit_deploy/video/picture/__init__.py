"""From a decoded frame to the model's square and its motion map."""
