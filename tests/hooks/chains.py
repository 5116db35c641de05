from nano_accel.hooks import Hooks
from nano_accel.hooks.chain import Order


def installed(chain, *wrappers):
    """Outermost first. They are added in reverse, since only their order must count."""
    hooks = Hooks()
    for order, wrapper in reversed([*zip(Order, wrappers, strict=False)]):
        getattr(hooks, chain).add(order, wrapper)
    return hooks.installed()
