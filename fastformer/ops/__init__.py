"""Per op: argument checks, choice of back end, registration, autograd and autocast."""
