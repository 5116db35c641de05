"""Each module is a command that measures one further figure of the docs."""
