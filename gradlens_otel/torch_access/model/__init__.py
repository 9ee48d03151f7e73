"""The watched model, and the optimizers and scaler that train it."""
