"""What `explain` says of one op in a call."""

import fastformer as ff


def steps(model, op, *args, **kwargs):
    return [step for step in ff.explain(model, *args, **kwargs) if step.op == op]


def paths_in_order(model, op, *args, **kwargs):
    return [step.path for step in steps(model, op, *args, **kwargs)]
