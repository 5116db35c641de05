"""Records a model's call as a graph, rewrites it, and runs it. docs/graph.md has the method."""
