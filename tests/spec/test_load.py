"""Bad specs get a place, a cause and a remedy. Good ones read the same however they were saved."""

import re
from pathlib import Path

import pytest
import tomli
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from harness import InputError
from harness.spec.source import Problem, Source
from support import LLAMA_7B, ROOT, command

TEXT = LLAMA_7B.read_text()


def edited(old, new):
    assert old in TEXT
    Path("s.toml").write_text(TEXT.replace(old, new, 1))
    return "s.toml"


@pytest.mark.parametrize(
    ("old", "new", "place", "remedy"),
    [
        ("hidden =", "hiden =", "s.toml:5: model.hiden: unknown key", "Did you mean 'hidden'?"),
        ("[train]", "[trian]", "s.toml:12: trian: unknown key", "Did you mean 'train'?"),
        ("vocab = 32000", "seq = 8", "s.toml:9: model.seq: unknown key", "belongs under [train]"),
        (
            "layers = 32",
            'layers = "32"',
            "s.toml:4: model.layers: expected a whole number",
            "no quotes",
        ),
        (
            "layers = 32",
            "layers = true",
            "s.toml:4: model.layers: expected a whole number",
            "like 8",
        ),
        (
            "layers = 32",
            "layers = 10001",
            "s.toml:4: model.layers: 10001 is out of range",
            "10,000",
        ),
        (
            "heads = 32",
            "heads = 30",
            "s.toml:6: model.heads: 30 heads do not divide",
            "divide 4096",
        ),
        ("kv_heads = 32", "kv_heads = 5", "s.toml:7: model.kv_heads", "divide 32"),
        ("hidden = 4096\n", "", "s.toml:1: model.hidden: the llama family needs", "Add hidden"),
        ("vocab = 32000", "top_k = 2", "s.toml:9: model.top_k: the llama family has no", "Remove"),
        ('"llama"', '"lama"', "s.toml:3: model.family: no family 'lama'", "Did you mean 'llama'?"),
        ("seq = 4096", "seq = -5", "s.toml:13: train.seq: -5 is out of range", "greater than 0"),
        ('"bf16"', '"bf17"', "s.toml:15: train.dtype: 'bf17' is not supported", "'bf16'"),
        ("h100-sxm-80gb", "h100-smx", "s.toml:18: mesh.device: no device", "Did you mean"),
        ("nodes = 8", "nodes = 1000000", "s.toml:19: mesh.nodes: 8,000,000 devices", "smaller"),
        ("nodes = 8", "nodes = 8\naxes = { a = 2 }", "s.toml:20: mesh.axes", "Remove one"),
        (
            "gbps = 3200",
            "gbps = nan",
            "s.toml:21: mesh.inter_node_gbps: expected a finite",
            "like 1.5",
        ),
        ("ffn = 11008", "ffn = 11,008", "s.toml:8: not valid TOML", "key = value"),
        (
            "[calibrate]",
            "[plan]\ntp = 3\n[calibrate]",
            "s.toml:24: plan.tp: tp = 3 does not divide model.heads (32)",
            "1, 2, 4, 8",
        ),
        (
            "[calibrate]",
            "[plan]\npp = 64\n[calibrate]",
            "s.toml:24: plan.pp: pp = 64 is more than the model's 32 layers",
            "1, 2, 4",
        ),
        (
            "[calibrate]",
            "[plan]\ntp = 8\ndp = 64\n[calibrate]",
            "s.toml:23: plan: no layout has all",
            "must be 64",
        ),
        ("[calibrate]", "[plan]\nzero = [1, 4]\n[calibrate]", "s.toml:24: plan.zero[1]", "3"),
        ("budget_s = 60", 'categories = ["linaer"]', "s.toml:24: calibrate.categories", "'linear'"),
        (
            'family = "llama"',
            'module = "os:abort"',
            "s.toml:3: model.module: loading this runs code",
            "--trust-code",
        ),
    ],
)
def test_place_cause_and_remedy(old, new, place, remedy):
    status, out, err = command("run", edited(old, new))
    assert (status, out) == (2, "")
    assert re.search(f"{re.escape(place)}.*\n  .*{re.escape(remedy)}", err), err


def test_all_errors_come_at_once_in_the_order_of_their_lines():
    Path("s.toml").write_text(
        TEXT.replace("ffn", "fn")
        .replace("seq = 4096", "seq = 1.5")
        .replace("nodes = 8", "nodes = 0")
    )
    assert re.findall(r"s\.toml:(\d+)", command("validate", "s.toml").err) == ["8", "13", "19"]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("plan.tp=3", "--set plan.tp=3: plan.tp"),
        ("plan.tpp=2", "--set plan.tpp=2: plan.tpp: unknown key"),
        ("plna.tp=2", "--set plna.tp=2: plna: unknown key"),
        ("model.heads=30", "--set model.heads=30: model.heads"),
        ("plan.tp", "not a key and a value"),
        ("model.name.x=1", "not a key and a value"),
    ],
)
def test_a_bad_override_is_blamed_not_the_file(override, words):
    status, _, err = command("plan", LLAMA_7B, "--set", override)
    assert status == 2
    assert words in err


def test_overrides_are_toml_values_or_text():
    spec = harness.load_spec(
        LLAMA_7B, ["plan.tp=[1, 2]", "plan.recompute=full", "train.dtype = BF16"]
    )
    assert (spec.plan.tp, spec.plan.recompute, spec.train.dtype) == ([1, 2], ["full"], "bf16")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_as_editors_save_it(encoding, newline):
    Path("s.toml").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert harness.load_spec("s.toml").model_dump() == harness.load_spec(LLAMA_7B).model_dump()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "nothing to run"),
        (b"[model]\nname = '\xff\xfe\x81'", "s.toml:2: this is not UTF-8"),
        (b"#" * (2**24 + 1), "16 MiB"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"a = " + b"9" * 5000, "not valid TOML"),
    ],
    ids=["empty", "binary", "huge", "deep", "long"],
)
def test_files_that_are_no_spec(data, words):
    Path("s.toml").write_bytes(data)
    with pytest.raises(InputError, match=re.escape(words)):
        harness.load_spec("s.toml")


@pytest.mark.parametrize("path", ["missing.toml", "."])
def test_unreadable_paths(path):
    status, _, err = command("validate", path)
    assert (status, "cannot read it" in err) == (2, True)


def test_a_preset_gives_the_model_and_its_training_but_not_the_mesh():
    Path("s.toml").write_text('[model]\npreset = "llama2_7b"\nlayers = 2\n[train]\nseq = 8')
    spec = harness.load_spec("s.toml")
    assert (spec.model.layers, spec.model.hidden, spec.train.seq) == (2, 4096, 8)
    assert (spec.train.global_batch, spec.mesh.devices) == (1024, 1)


@pytest.mark.parametrize("name", ["llama2_7b", "sharded_graph", "sweep"])
def test_a_resolved_spec_means_the_same(name):
    path = ROOT / "specs" / f"{name}.toml"
    Path("full.toml").write_text(command("validate", path, "--resolved").out)
    assert tomli.loads(Path("full.toml").read_text())["plan"]["headroom"] == 0.08
    assert (
        command("validate", "full.toml", "--json").json == command("validate", path, "--json").json
    )


LINES = """\
# [decoy] = "text"
a.b = '''
[not.a.table]
'''
[t]
"quoted.key" = "# ] not a comment"
list = [
  1,  # ]
  { x = 1, y = [2,
     3] },
]
[[many]]
[[many]]
k = 1
[[many.inner]]
[[many.inner]]
deep = { p.q = 1 }
"""


@pytest.mark.parametrize(
    ("key", "line"),
    [
        (("a", "b"), 2),
        (("t", "quoted.key"), 6),
        (("t", "list", 0), 8),
        (("t", "list", 1, "y", 1), 10),
        (("t", "missing"), 5),
        (("many", 0), 12),
        (("many", 1, "k"), 14),
        (("many", 1, "inner", 1, "deep", "p", "q"), 17),
    ],
)
def test_the_line_of_a_key(key, line):
    assert str(Source(Path("f"), LINES).error([Problem(key, "", "")])).startswith(f"f:{line}:")


VALUES = st.sampled_from(
    [
        "0",
        "-1",
        "3",
        "1e400",
        "2.5",
        "true",
        '""',
        '"x"',
        "[]",
        "[0]",
        "[[1]]",
        '["x"]',
        "{}",
        "{ a = 1 }",
        "1979-05-27",
        "99999999999",
        "-1e3",
        '"None"',
    ]
)


@settings(max_examples=100)
@given(st.sampled_from(["llama2_7b", "sharded_graph", "sweep"]), st.data())
def test_no_mutation_gives_a_traceback(name, data):
    text = (ROOT / "specs" / f"{name}.toml").read_text()
    places = list(re.finditer(r'"[^"\n]*"|-?\d+|\[[^\n=]*\]|\{[^\n]*\}|\n[^\n]+', text))
    places += re.finditer(r'(?<=[ \[])("[^"\n]*"|-?\d+)', text)
    place = data.draw(st.sampled_from(places))
    value = "" if place[0].startswith("\n") else data.draw(VALUES)
    Path("s.toml").write_text(text[: place.start()] + value + text[place.end() :])
    status, _, err = command("validate", "s.toml")
    assert status == 0 or (status == 2 and err.startswith("error: s.toml"))
