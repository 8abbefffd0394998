"""Catching, on any device, what would make the host wait for a GPU."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_READING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class _NoReads(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        reads = any(tag in op.tags for tag in _READING)
        if op is torch.ops.aten.index.Tensor:  # only a boolean index has a shape that must be read
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not reads, f"{op} reads a value on the host"
        return op(*args, **kwargs or {})


@contextmanager
def forbid_host_reads():
    refuse = mock.Mock(side_effect=AssertionError("a tensor was read on the host"))
    with mock.patch.multiple(torch.Tensor, tolist=refuse, cpu=refuse), _NoReads():
        yield
