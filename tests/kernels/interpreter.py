"""Triton's interpreter, which runs the kernels where there is no GPU."""

import os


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
        return patched[function.__module__]

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
