"""Triton's interpreter, which runs the kernels where there is no GPU."""

import os

import numpy as np
import torch


def span(tensor):
    """The addresses of its first and last elements."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()


def use_interpreter():
    """Call it before a kernel is defined. Only tests that call a kernel by name are interpreted."""
    os.environ["TRITON_INTERPRET"] = "1"
    try:
        from triton.runtime import interpreter
    except ImportError:
        return
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    # Each call of a device function, `tl.sum` among them, patches all of `tl` anew, which is most of a
    # launch's time. The patches last until the launch ends.
    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
            # Triton 3.6 calls int() on an array of one element, which NumPy refuses from 2.4 on.
            interpreter.tl.tensor.__index__ = lambda self: int(self.handle.data.item())
        return patched[function.__module__]

    def launch_afresh(*arguments, **options):
        patched.clear()
        spans[:] = [span(each) for each in arguments if isinstance(each, torch.Tensor)]
        return launch(*arguments, **options)

    # A stray read seldom changes a result here, and may stop a GPU.
    def within_arguments(access, place_of_mask):
        def checked(builder, pointers, *others):
            used = pointers.data[np.broadcast_to(others[place_of_mask].data, pointers.data.shape)]
            if used.size:
                least, most = int(used.min()), int(used.max())
                assert any(first <= least and most <= last for first, last in spans), "out of bounds"
            return access(builder, pointers, *others)

        return checked

    builder, spans = interpreter.InterpreterBuilder, []
    builder.create_masked_load = within_arguments(builder.create_masked_load, 0)
    builder.create_masked_store = within_arguments(builder.create_masked_store, 1)
    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
