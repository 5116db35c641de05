"""What a plan computes, as plain data, and how ATen's operators are lowered to it."""
