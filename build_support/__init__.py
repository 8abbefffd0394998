"""How setup.py builds the two extensions. None of this is installed."""
