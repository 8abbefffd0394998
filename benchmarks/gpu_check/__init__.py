"""The check on a real GPU, in stages. CONTRIBUTING.md describes it under "On a GPU"."""
