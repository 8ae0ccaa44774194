import subprocess
import sys

from support import LLAMA_7B

SCRIPT = """
import sys, torch
from harness.ops import dynamo

with dynamo.stand_in_allowed(), dynamo.unloaded():
    assert (torch.empty(2, 1, device="meta") * torch.empty(3, device="meta")).shape == (2, 3)
assert "torch._dynamo" not in sys.modules and "_dynamo" not in vars(torch)
with dynamo.stand_in_allowed(), dynamo.unloaded():
    from torch._dynamo.eval_frame import is_dynamo_supported
assert torch._dynamo is sys.modules["torch._dynamo"] and torch._dynamo.__file__
assert torch.compile(lambda x: x * 2, backend="eager", fullgraph=True)(torch.ones(1)) == 2
"""


def test_meta_kernels_load_no_compiler_and_leave_it_usable():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)


AS_A_LIBRARY = """
import sys, harness
from harness.ops import dynamo

seen = set()
sys.setprofile(lambda *_: seen.add(type(sys.modules.get("torch._dynamo"))))
with dynamo.unloaded():
    len(seen)
sys.setprofile(None)
dynamo._StandIn.disable = None  # which building a graph would call
harness.build_graph(harness.load_spec(sys.argv[1]))
assert dynamo._StandIn not in seen and sys.modules["torch._dynamo"].__file__
"""


def test_the_stand_in_is_never_active_in_a_process_that_imports_harness():
    subprocess.run([sys.executable, "-c", AS_A_LIBRARY, LLAMA_7B], check=True)
