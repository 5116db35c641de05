"""One accelerated call: finding its objects, the `Job`, and running it under the passes."""
