"""A spec's errors come together, whichever check finds each, and none that only follows another."""

import re
from pathlib import Path

import pytest

import harness
from support import LLAMA_7B, ROOT, command

LLAMA = LLAMA_7B.read_text() + "\n[plan]\ntp = 2\n"
MESHES = LLAMA.replace("[mesh]", '[[mesh]]\nname = "a"') + '[[mesh]]\nname = "b"\nnodes = 2\n'
GRAPH = (ROOT / "specs" / "sharded_graph.toml").read_text()
SWEEPS = (ROOT / "specs" / "sweep.toml").read_text()

DEVICE = ("h100-sxm-80gb", "h1000", "mesh.device")
TP = ("tp = 2", "tp = 3", "plan.tp")


@pytest.mark.parametrize(
    ("text", "edits"),
    [
        (
            LLAMA,
            [
                ("hidden", "hiden", "model.hiden"),
                ("seq = 4096", "seq = -5", "train.seq"),
                DEVICE,
                TP,
            ],
        ),
        (
            LLAMA,
            [
                ("layers = 32", "layers = 0", "model.layers"),
                ("kv_heads = 32", "kv_heads = 5", "model.kv_heads"),
            ],
        ),
        (LLAMA, [("heads = 32", "heads = nan", "model.heads"), DEVICE]),
        (LLAMA, [('"llama"', '"lama"', "model.family"), ("nodes = 8", "nodes = 0", "mesh.nodes")]),
        (LLAMA, [("[train]", "[trian]", "trian"), ("nodes = 8", "nodes = 999999", "mesh.nodes")]),
        (LLAMA, [("vocab = 32000", "colour = 1", "model.colour"), DEVICE, TP]),
        (LLAMA, [DEVICE, ("budget_s = 60", 'categories = "x"', "calibrate.categories"), TP]),
        (LLAMA, [("global_batch = 1024", "global_batch = 1.5", "train.global_batch")]),
        (
            GRAPH,
            [
                ('inputs = ["x", "bias"]', "inputs = 1", "model.ops[0].inputs"),
                ("F.softmax", "F.sofmax", "model.ops[3]"),
            ],
        ),
        (
            GRAPH,
            [
                ("shape = [512]", "shape = [0]", "model.inputs.bias.shape[0]"),
                ("a100-sxm", "z", "mesh.device"),
            ],
        ),
        (
            GRAPH,
            [
                ("[8, 128, 8, -1]", "[7, -1]", "model.ops[2]"),
                ("data = 2", "data = 0", "mesh.axes.data"),
            ],
        ),
        (
            MESHES,
            [
                ("hidden", "hiden", "model.hiden"),
                ("h100-sxm-80gb", "h1000", "mesh[0].device"),
                ("nodes = 2", "nodes = -2", "mesh[1].nodes"),
            ],
        ),
        (
            SWEEPS,
            [
                ('"F.linear"', '"F.linaer"', "sweeps[0]"),
                ('dtype = "fp32"', "dtype = 1", "sweeps[1].dtype[0]"),
            ],
        ),
    ],
)
def test_each_fault_is_told_once_with_its_line(text, edits):
    for old, new, _ in edits:
        text = text.replace(old, new, 1)
    Path("s.toml").write_text(text)
    status, _, err = command("plan", "s.toml")
    told = re.findall(r"s\.toml:(\d+): (\S+):", err)
    assert (status, [key for _, key in told]) == (2, [key for _, _, key in edits]), err
    for (line, key), (_, new, _) in zip(told, edits, strict=True):
        assert new in text.split("\n")[int(line) - 1] or key.endswith("]")


@pytest.mark.parametrize(
    ("written", "usual"),
    [
        ("train.tokens=2T", "train.tokens=2e12"),
        ('train.tokens="1.5 billion"', "train.tokens=1_500_000_000"),
        ('train.tokens="1E12"', "train.tokens=1e12"),
        ("train.global_batch=2e3", "train.global_batch=2000"),
        ("train.optimizer=AdamW", "train.optimizer=adamw"),
        ("train.dtype=torch.float16", "train.dtype=fp16"),
        ("model.family=Llama", "model.family=llama"),
        ('plan.schedule=["1F1B", "Zero-Bubble"]', 'plan.schedule=["1f1b", "zero_bubble"]'),
    ],
)
def test_other_spellings(written, usual):
    first, second = (harness.load_spec(LLAMA_7B, [each]).model_dump() for each in (written, usual))
    assert first == second


@pytest.mark.parametrize(
    "value", ['"1,5T"', '"2X"', '"-2T"', '"0T"', "0", "inf", "nan", '"1e999"', "true"]
)
def test_tokens_that_are_no_count(value):
    status, _, err = command("plan", LLAMA_7B, "--set", f"train.tokens={value}")
    assert (status, ": train.tokens: " in err) == (2, True)


def test_each_line_that_is_no_toml_gets_its_own_remedy():
    lines = ["[train]", "tokens = 2T", "compiled = True", "dtype = “bf16”", "seq\u00a0= 1"]
    Path("s.toml").write_text("\n".join(lines), encoding="utf-8")
    told = re.findall(r"s\.toml:(\d): not valid TOML.*\n  (.*)", command("plan", "s.toml").err)
    assert told == [
        ("2", 'Put text in quotes: "2T".'),
        ("3", "Write true, in lower case."),
        ("4", "It has a left double quotation mark there. Retype it."),
        ("5", "It has a no-break space there. Retype it."),
    ]


def test_a_spec_pasted_with_its_fence():
    Path("s.toml").write_text(f"```toml\n{LLAMA}```\n")
    assert harness.load_spec("s.toml").plan.tp == [2]


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("[mesh]\naxes = {" + ",".join(f"a{i} = 9999" for i in range(2000)) + "}", "limit of 32"),
        ("".join(f"key{i} = 1\n" for i in range(2000)), "2,001 keys"),
        ("a" + ".a" * 900 + " = 1", "s.toml:3: a key is nested too deeply"),
        ("ops = [" + "1," * 200_001 + "]", "200,001 items are over the limit of 200,000"),
        (
            '[[sweeps]]\nop = "F.gelu"\n[sweeps.grid]\n'
            + "".join(f"n{i} = [1, 2, 3]\n" for i in range(10_000)),
            "over the limit of 100,000",
        ),
    ],
    ids=["axes", "keys", "depth", "ops", "points"],
)
def test_limits(more, said):
    Path("s.toml").write_text(f'[model]\npreset = "llama2_7b"\n{more}')
    status, _, err = command("validate", "s.toml")
    assert (status, said in err) == (2, True), err
