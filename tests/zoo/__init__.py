"""Training loops as people write them. Each maker gives `(function, *args)`."""

import inspect

from zoo import classics, data, habits, layers, places

LOOPS = {
    name: maker
    for module in (classics, habits, data, places, layers)
    for name, maker in vars(module).items()
    if inspect.isfunction(maker) and maker.__module__ == module.__name__ and name[0] != "_"
}
