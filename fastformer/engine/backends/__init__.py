"""The back ends, each a table from the plan's ops to their implementations.

| Back end    | Takes                                                  | Costs the host     |
|-------------|--------------------------------------------------------|--------------------|
| `kernels`   | Layers on a GPU that our kernels cover whole           | Least              |
| `onednn`    | A frozen model's layers on the CPU                     | Little             |
| `torch_ops` | All that the others decline, and all under a compiler  | About what stock does |
"""
