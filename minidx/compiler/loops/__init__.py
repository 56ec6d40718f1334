"""The loop IR: programs as fused loop nests over flat buffers, for every code generator."""
