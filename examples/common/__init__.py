"""The parts of the example scripts that are not about their models."""
