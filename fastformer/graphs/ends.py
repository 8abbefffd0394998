"""Serving with a model's embeddings, pooler and classifier inside its stack's graph.

Training leaves them outside. There, a graph would have to hold the gradient of the whole table of
embeddings, and torch's dropout would draw other masks for packed tokens than an eager call does.
"""

from torch import Tensor

from ..engine import frozen
from ..engine.context import Context, Request
from ..engine.execute import draw
from ..engine.layout import Layout
from ..engine.run import Pass, bind
from ..engine.stack import Stack
from .cache import GraphCache
from .job import Ends, Job


def run_with_ends(
    stack: Stack, ids: Tensor, like: Tensor, layout: Layout, ends: Ends
) -> list[Tensor]:
    """`ids` are packed as `layout` says. `like` has the form of the embeddings' output."""
    graphs, copies = stack.graphs, frozen.weights_for(stack, like)
    assert isinstance(graphs, GraphCache)
    # The plan only has to know that some rows will be chosen. The job finds them.
    bound = bind(stack, like, Request(layout.starts if ends.first_only else None), copies)
    job = Job([Pass(stack, bound, ids, Context(layout), draw(bound, like))], like, ends, copies)
    results = graphs.run(job)
    return job.run() if results is None else results
