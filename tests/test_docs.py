"""The manual's commands, specs, Python and links are real.

A page's code blocks run in order, in one folder. A block whose first line is a comment with a
file's name is saved as that file. Any other file that a command names is the page's latest block of
that kind, or else a small sample.
"""

import json
import re
import shlex
import shutil
from itertools import takewhile
from pathlib import Path
from unittest.mock import patch

import pytest
import tomli
import tomli_w
import torch
import typer

import harness
from harness.cli import app
from harness.spec.keys import tables
from harness.spec.load import load_spec
from harness.spec.schema import Spec
from support import ROOT, SMALL, command, small_llama

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = ROOT / "tests" / "costs" / "samples"
CONFIG = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 1024, "vocab_size": 1024}
CONFIG |= {"num_attention_heads": 8, "intermediate_size": 2048}
RUNS = "id,preset,device,nodes,dp,micro_batch,step_s\na,bert_base,a100,1,8,64,0.2\n"
# These start ranks or compilers, or need a GPU or a run's files. Their own tests run them; here
# they are parsed.
HEAVY = ("verify", "kernels", "--collectives", "dry-run", "selftest", "diagnose")
SMALLER = {"ViTConfig(": "ViTConfig(num_hidden_layers=1, "}


class Reader:
    """Does what a page says."""

    def __init__(self):
        self.latest = {
            ".toml": tomli_w.dumps(small_llama()),
            ".json": json.dumps(CONFIG),
            ".log": (SAMPLES / "nccl.log").read_text(),
            ".csv": RUNS,
        }
        self.names = {"torch": torch, "model": torch.nn.Linear(4, 4)}
        self.names["example_batch"] = torch.ones(2, 4)
        shutil.copytree(ROOT / "specs", "specs")
        shutil.copytree(SAMPLES, ".", dirs_exist_ok=True)

    def toml(self, text):
        """A part of a spec is tried with a model that suits it."""
        data = tomli.loads(text)
        if not data.keys() & {"model", "sweeps"}:
            text = tomli_w.dumps({"model": SMALL | {"heads": 8}} | data)
        if config := data.get("model", {}).get("hf_config"):
            self.provide(Path(config) if config.endswith(".json") else Path(config, "config.json"))
        self.latest[".toml"] = text
        Path("block.toml").write_text(text, encoding="utf-8")
        assert command("validate", "block.toml", "--trust-code", "--json").json

    def csv(self, text):
        self.latest[".csv"] = text
        Path("block.csv").write_text(text, encoding="utf-8")
        words = ["costs", "predict"] if "time_us" in text else ["predict"]
        rows = command(*words, "block.csv", "--json").json["rows"]
        assert [row["error"] for row in rows if "error" in row] == []

    def python(self, text):
        if '"cuda"' in text and not torch.cuda.is_available():
            compile(text, "block", "exec")
            text = "\n".join(re.findall(r"^(?:import|from) .*", text, re.MULTILINE))
        exec(text, self.names)

    def sh(self, text):
        for line in re.sub(r"\$\(date [^)]*\)", "today", text.replace("\\\n", "")).splitlines():
            for each in line.split("&&"):
                self.shell_command(shlex.split(each, comments=True))

    bash = sh

    def shell_command(self, words):
        if "harness" not in words:
            for word in words:
                assert not re.match("(benchmarks|specs|tests)/", word) or any(ROOT.glob(word))
            return
        heavy = words[0] == "torchrun" or set(words) & set(HEAVY)
        words, out = words[words.index("harness") + 1 :], None
        if ">" in words:
            *words, _, out = words
        if heavy or "-completion" in words[0]:
            return parse(words)
        for word in words[2 if words[0] == "costs" else 1 :] if "export" not in words else ():
            if "=" not in word and Path(word).suffix in self.latest:
                self.provide(Path(word))
        if words[0] in ("run", "calibrate"):
            words += ["--budget", "0.5"]
        if words[0] in ("run", "plan"):
            words += ["--no-report"]
        if (outcome := command(*words)).status > 1:  # perhaps only for the narrowing
            with patch("harness.load_spec", load_spec):
                outcome = command(*words)
        assert outcome.status in ((0, 1) if "compare" in words else (0,)), (words, outcome.err)
        if out:
            Path(out).write_text(outcome.out, encoding="utf-8")

    def provide(self, path):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(self.latest[path.suffix], encoding="utf-8")


def narrowed(path, overrides=(), **options):
    """A whole search takes seconds, and has tests of its own."""
    spec = load_spec(path, overrides, **options)
    more = ["plan.per_op=false"] if spec.model and spec.plan.per_op is None else []
    if spec.model and (spec.model.heads or spec.model.hf_config):
        pins = {"tp", "pp", "cp", "ep", "micro_batch"} - spec.plan.model_fields_set
        pins -= {"ep"} if spec.train.ep_overlap else set()
        more = [f"plan.{key}=1" for key in sorted(pins)]
    try:
        return load_spec(path, [*overrides, *more, "plan.per_op_time_s=1"], **options)
    except harness.InputError:
        return spec


def parse(words):
    """Raises for an unknown command or option."""
    found, words = typer.main.get_command(app), list(takewhile("--".__ne__, words))
    while words and words[0] in getattr(found, "commands", ()):
        found = found.commands[words.pop(0)]
    options = {name for each in found.params for name in each.opts}
    assert not hasattr(found, "commands") or words[0] in options
    assert {word for word in words if word.startswith("--")} <= options


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_says_runs(page, quick, monkeypatch):
    monkeypatch.setattr("harness.api.measuring.available", lambda: False)  # the interpreter
    monkeypatch.setattr("harness.load_spec", narrowed)
    reader = Reader()
    for language, text in re.findall(r"```(\w*)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        for large, small in SMALLER.items():
            text = text.replace(large, small)
        if named := re.match(r"# ([\w/]+\.(py|toml))\b", text):
            Path(named[1]).write_text(text, encoding="utf-8")
        if language in ("toml", "csv", "sh", "bash") or (language == "python" and not named):
            getattr(reader, language)(text)


@pytest.mark.parametrize("words", ["verfy s.toml", "verify s.toml --rank 2", "kernels chek"])
def test_parsing_can_fail(words):
    with pytest.raises(AssertionError):
        parse(words.split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists()
        titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles
        ]


def test_the_manual_names_every_key_option_and_public_name():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    fields = [field for key, field in Spec.model_fields.items() if key != "frameworks"]
    found = [each for field in fields for each in tables(field.annotation)]
    names = {key for table in found for key in table.model_fields} | set(harness.__all__)
    commands = [typer.main.get_command(app)]
    for each in commands:
        commands += getattr(each, "commands", {}).values()
        names |= {name for param in each.params for name in param.opts if name[:2] == "--"}
    assert sorted(name for name in names if not re.search(rf"\W{name}\W", text)) == []
