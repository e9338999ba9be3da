"""Models and data to experiment with: a small GPT, and text to train it on."""
