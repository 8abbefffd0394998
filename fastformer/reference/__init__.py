"""Each op twice in plain PyTorch: as explicit maths (the oracle), and as the fallback."""
