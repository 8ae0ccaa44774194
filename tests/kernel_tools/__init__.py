"""What can be learnt about any Triton kernel without a GPU.

| module | tells |
|---|---|
| `ahead` | whether it compiles for a GPU, with its spills, access widths and offset types |
| `sass` | the instructions that a thread of its NVIDIA code runs |
| `traffic` | the bytes that its loads and stores move, and those of torch's own ops |
| `poison` | whether it writes all of its outputs |
| `tunings` | whether every autotune configuration is right, not just the first |
"""
