"""What everything else stands on: the CPU, the native library, PyTorch's private names, pytrees."""
