import subprocess
import sys

SCRIPT = """
import sys, torch
from harness.ops import dynamo

with dynamo.unloaded():
    assert (torch.empty(2, 1, device="meta") * torch.empty(3, device="meta")).shape == (2, 3)
assert "torch._dynamo" not in sys.modules and "_dynamo" not in vars(torch)
with dynamo.unloaded():
    from torch._dynamo.eval_frame import is_dynamo_supported
assert torch._dynamo is sys.modules["torch._dynamo"] and torch._dynamo.__file__
assert torch.compile(lambda x: x * 2, backend="eager", fullgraph=True)(torch.ones(1)) == 2
"""


def test_meta_kernels_load_no_compiler_and_leave_it_usable():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
