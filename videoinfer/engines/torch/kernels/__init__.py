"""Calls on torch tensors that use the custom kernels, for a batch with one set of weights.

They do so only inside `launch.queued_on`. Elsewhere, and for tensors that suit no kernel, they are
plain torch calls, which `torch.compile` can trace.
"""
