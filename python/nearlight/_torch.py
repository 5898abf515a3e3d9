"""PyTorch, or an error that says how to get it."""

try:
    import torch as torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "this part of Nearlight needs PyTorch 2.4 or later: pip install torch", name="torch"
    ) from error
