"""Telling which of the engine's routes made a tensor."""


def fused_nodes(tensor):
    """How many layers ran as one autograd node on the way to it."""
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return sum(node.name() == "FusedLayerBackward" for node in seen)
