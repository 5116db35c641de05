from nano_accel.hooks.chain import Chain, Order


def chain_of(*wrappers):
    """Outermost first. They are added in reverse, since only their order must count."""
    chain = Chain()
    for order, wrapper in reversed([*zip(Order, wrappers, strict=False)]):
        chain.add(order, wrapper)
    return chain
