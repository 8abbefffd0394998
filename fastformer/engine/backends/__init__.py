"""The back ends, each a table from the plan's ops to their implementations.

| Back end     | Takes                                                                |
|--------------|----------------------------------------------------------------------|
| `kernels`    | Layers on a GPU that our kernels cover whole                         |
| `native`     | A frozen model's layers on the CPU, in one call into C++             |
| `packed_ops` | The same op by op, in half precision or where `native` declines      |
| `torch_ops`  | All that the others decline, and everything under a compiler         |
"""
