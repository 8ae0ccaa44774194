"""What helps to write a spec: `init`, the lists, the JSON Schema and shell completion."""

import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import tomli

import harness
from harness.spec.described import described
from harness.spec.keys import tables
from harness.spec.load import presets
from harness.spec.schema import Spec
from support import LLAMA_7B, command, write_spec


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft202012Validator.check_schema(schema := command("schema").json)
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("name", presets())
def test_init_means_what_its_preset_does(name, validator):
    Path("s.toml").write_text(text := command("init", name).out, encoding="ascii")
    assert (
        harness.load_spec("s.toml").model_dump() == harness.load_spec(presets()[name]).model_dump()
    )
    validator.validate(tomli.loads(text))


def test_each_key_that_init_offers_can_be_uncommented(validator):
    text = command("init").out
    offers = list(re.finditer(r"^# (?=\w+ = )", text, re.MULTILINE))
    assert len(offers) > 10
    for offer in offers:
        Path("s.toml").write_text(changed := text[: offer.start()] + text[offer.end() :])
        harness.load_spec("s.toml")
        validator.validate(tomli.loads(changed))


def test_init_forgives_and_suggests():
    assert command("init", "Llama-2-7B").out == command("init", "llama2_7b").out
    status, out, err = command("init", "lama2_7b")
    assert (status, out, "Did you mean 'llama2_7b'?" in err) == (2, "", True)


def every_table(table=Spec):
    inner = {each for field in table.model_fields.values() for each in tables(field.annotation)}
    return {table}.union(*map(every_table, inner))


def test_every_key_is_described():
    keys = {(table, key) for table in every_table() for key in table.model_fields}
    assert [(table.__name__, key) for table, key in keys if key not in described(table)] == []


@pytest.mark.parametrize(
    ("table", "valid"),
    [
        ({"plan": {"tp": 2, "zero": [0, 3]}}, True),
        ({"train": {"tokens": "2T"}}, True),
        ({"train": {"tokens": 1e12}}, True),
        ({"plan": {"zero": 4}}, False),
        ({"plan": {"tp": []}}, False),
        ({"train": {"seq": 0}}, False),
        ({"train": {"dtype": "int8"}}, False),
        ({"train": {"sequence": 8}}, False),
        ({"mesh": {"nodes": "2"}}, False),
    ],
)
def test_the_schema_agrees_with_the_reader(table, valid, validator):
    data = {"model": {"preset": "llama2_7b"}} | table
    assert validator.is_valid(data) == valid
    if valid:
        harness.load_spec(write_spec(**data))
    else:
        with pytest.raises(harness.InputError):
            harness.load_spec(write_spec(**data))


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("ops", {"name": "F.gelu", "category": "elementwise"}),
        ("ops", {"name": "nn.Linear", "category": "linear"}),
        ("presets", {"name": LLAMA_7B.stem, "kind": "llama", "devices": 64}),
        ("devices", {"name": "h100-sxm-80gb", "tflops": 989}),
        ("frameworks", {"name": "other", "zero": [0, 1, 2, 3]}),
        ("architectures", {"name": "qwen3"}),
    ],
)
def test_lists(kind, row):
    assert any(row.items() <= each.items() for each in command("list", kind, "--json").json[kind])
    assert row["name"] in command("list", kind).out.split()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("cal", "calibrate"),
        ("init llama2", "llama2_7b"),
        ("plan s.toml --device h2", "h200-sxm"),
        ("plan s.toml --set plan.mi", "plan.micro_batch="),
    ],
)
def test_completion(typed, offered, monkeypatch):
    monkeypatch.setenv("_HARNESS_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"harness {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert offered in command().out.split()


def test_none_of_it_imports_torch():
    script = """if True:
        import contextlib, sys
        from harness.cli import main
        from harness.runs.table import read_runs
        for words in "--help", "init", "schema", "list presets", "list devices", "init nothing":
            sys.argv[1:] = words.split()
            with contextlib.suppress(SystemExit):
                main()
        sys.exit("torch" in sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
