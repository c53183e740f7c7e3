"""Some libraries read an attribute of a model where they should ask it. Only the reader tells what it wants."""

import inspect


def reader() -> str:
    """To be called in a property or the like: the module and the function that are reading it."""
    frame = inspect.currentframe()
    for _ in range(2):
        frame = frame and frame.f_back
    # Wrappers pass unknown attributes on to the module that they hold.
    while frame is not None and frame.f_code.co_name in ("__getattr__", "overriding"):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
