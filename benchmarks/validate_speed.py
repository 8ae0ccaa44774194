"""How `harness validate` scales with layers and ops: python benchmarks/validate_speed.py"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

SPECS = Path(__file__).parents[1] / "specs"
OPS = ("F.gelu", "torch.tanh", "torch.neg", "Tensor.clone")
REPEATS = 3


def chain(folder: Path, length: int) -> Path:
    """Write a spec with a chain of `length` ops, last op first: the worst order for the sort."""
    ops = (
        f'[[model.ops]]\nname = "n{i + 1}"\nop = "{OPS[i % len(OPS)]}"\ninputs = ["n{i}"]\n'
        for i in reversed(range(length))
    )
    path = folder / f"chain_{length}.toml"
    path.write_text("[model.inputs]\nn0 = { shape = [8, 128, 512] }\n" + "".join(ops))
    return path


def seconds(spec: Path) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "harness", "validate", spec]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        chains = chain(Path(folder), 2000), chain(Path(folder), 20_000)
        for pair, most in [((SPECS / "bert_base.toml", SPECS / "t_1t.toml"), 1.2), (chains, 12)]:
            runs = [[seconds(spec) for spec in pair] for _ in range(REPEATS)]
            small, large = map(min, zip(*runs, strict=True))
            rows.append((pair[0].stem, small, pair[1].stem, large, large / small, most))
    print(tabulate(rows, ("spec", "s", "spec", "s", "ratio", "at most"), "pipe", floatfmt=".2f"))


if __name__ == "__main__":
    main()
