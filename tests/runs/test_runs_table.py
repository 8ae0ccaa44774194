"""A runs table's rows become specs, however it was saved, and a bad row stops no other."""

import csv
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.costs.importing import op_tables
from harness.errors import InputError
from harness.runs.columns import COLUMNS
from harness.runs.table import read_runs
from harness.runs.writing import with_rows
from harness.spec.keys import squeezed
from harness.tabular import files
from harness.tabular.synonyms import SYNONYMS
from support import small_llama, write_spec

TABLE = """\
id,source,group,device,nodes,family,layers,hidden,heads,seq,dtype,dp,tp,zero,sp,recompute,step_s,oom
a,lab,g,h100,2,llama,4,1024,8,2048,bf16,8,2,0,true,full,1.25,false
b,lab,g,h100,2,gpt,4,1024,8,,fp16,16,1,3,false,,,true
"""


def runs_of(text, encoding="utf-8"):
    Path("runs.csv").write_bytes(text.encode(encoding))
    return read_runs("runs.csv")


def meaning(runs):
    return [(run.id, run.error, run.spec.model_dump(), run.step_s, run.oom) for run in runs]


def test_cells_become_keys_and_pins():
    a, b = runs_of(TABLE)
    assert (a.id, a.line, a.source, a.group, a.step_s, a.oom) == ("a", 2, "lab", "g", 1.25, False)
    plan = a.spec.plan
    assert (plan.dp, plan.zero, plan.sp, plan.recompute) == ([8], [0], [True], ["full"])
    assert (a.spec.mesh.devices, a.spec.mesh.fabric, a.spec.model.hidden) == (16, None, 1024)
    assert (b.spec.train.seq, b.spec.plan.recompute, b.step_s, b.oom) == (None, None, None, True)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE.replace("\n", "\r\n"), "utf-8-sig"),
        (TABLE.replace(",", "\t"), "utf-16"),
        (TABLE.replace(",", ";").replace(".", ",").replace("true", "WAHR"), "cp1252"),
        ("Our runs\n\n" + TABLE.replace("\n", "\n,,,\n"), "utf-8"),
        (TABLE.replace("step_s", "Step (s)").replace("\n", ",note\n"), "utf-8"),
        (TABLE.replace(",2048,", ',"2,048",').replace(",8,", ",8.0,"), "utf-8"),
        (TABLE.replace("bf16", "torch.bfloat16").replace(",,fp16", ",N/A,FP16"), "utf-8"),
    ],
)
def test_it_means_the_same_however_it_is_saved(text, encoding):
    assert meaning(runs_of(text, encoding)) == meaning(runs_of(TABLE))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("1.25", "NaN", "column step_s is NaN"),
        ("1.25", "0", "column step_s is zero"),
        ("2048", "-5", "column seq: -5"),
        ("2048", "inf", "column seq is infinite"),
        ("2048", "2.5", "column seq is '2.5', and must be a whole number"),
        (",4,", ",10001,", "column layers: 10001"),
        ("full", "fill", "column recompute: 'fill' is not supported.\n  Did you mean 'full'?"),
        ("true", "maybe", "column sp is 'maybe'"),
        ("llama", "", "the row names no model"),
        ("1.25", "1,25,1", "the row has 20 cells"),
    ],
)
def test_a_bad_row_is_named_and_the_others_go_on(old, new, said):
    bad, good = runs_of(TABLE.replace(old, new, 1))
    assert (bad.id, bad.spec, good.error) == ("a", None, None)
    assert bad.error.startswith(f"runs.csv:2: {said}")


def test_cells_override_a_spec_and_later_errors_find_their_place():
    Path("in").mkdir()
    write_spec("in/s.toml", **small_llama(mesh={"axes": {"x": 2}}))
    Path("in/runs.csv").write_text("spec,layers,nodes,stage_layers\ns.toml,6,3,4 2\ns.toml\nno\n")
    first, second, third = read_runs("in/runs.csv")
    assert (first.id, first.spec.model.layers, first.spec.mesh.devices) == ("2", 6, 24)
    assert first.spec.plan.stage_layers == [4, 2]
    assert (second.spec.model.layers, second.spec.mesh.devices) == (4, 2)
    assert third.error.startswith("in/runs.csv:4: column spec: in/no: cannot read it")
    places = [str(run.spec.error(("model", "layers"), "odd.", "")) for run in (first, second)]
    assert places[0].startswith("in/runs.csv:2: column layers: odd.")
    assert places[1].startswith("in/runs.csv:3: in/s.toml:3: model.layers: odd.")


def test_a_whole_layout_gives_the_nodes():
    runs = runs_of("preset,dp,tp\nllama2_7b,4,8\nllama2_7b,2,\n")
    assert [(run.spec.mesh.nodes, run.spec.mesh.devices) for run in runs] == [(4, 32), (1, 2)]


@pytest.fixture
def told(caplog, monkeypatch):
    """What is logged, whether or not a command has taken over the logger."""
    monkeypatch.setattr(
        "logging.Logger.callHandlers", lambda _, record: caplog.handler.emit(record)
    )
    return lambda: [message for message in caplog.messages if message.startswith("warning")]


def test_every_column_that_is_ignored_is_named(told):
    runs_of("preset,dp,micro_bach,owner,batch_size,ckpt\nllama2_7b,1,2,me,64,full\n")
    assert [message.removeprefix("warning: runs.csv:1: ") for message in told()] == [
        "the column 'micro_bach' is ignored. Did you mean 'micro_batch'?",
        "the column 'batch_size' is ignored. Did you mean 'global_batch' or 'micro_batch'?",
        "these columns are ignored: 'owner', 'ckpt'.",
    ]


def test_columns_are_read_by_the_trainers_names(told):
    row = "\nllama2_7b,2048,2,3,4,64,fp32\n"
    theirs = runs_of("preset,seq_len,tensor-parallel-size,ZeRO stage,MBS,GBS,precision" + row)
    ours = runs_of("preset,seq,tp,zero,micro_batch,global_batch,dtype" + row)
    assert (meaning(theirs), told()) == (meaning(ours), [])


def test_a_synonym_has_one_meaning():
    others = [squeezed(other) for names in SYNONYMS.values() for other in names.split()]
    assert len(others) == len(set(others))
    for columns in (COLUMNS, op_tables.COLUMNS):
        within = {squeezed(other) for name in columns for other in SYNONYMS.get(name, "").split()}
        assert within.isdisjoint(map(squeezed, columns))
    assert SYNONYMS.keys() <= {*COLUMNS, *op_tables.COLUMNS}


def test_a_rate_whose_point_may_be_for_thousands_is_questioned_once(told):
    runs_of("preset,nodes,inter_node_gbps\nllama2_7b,2,1600\n" + "llama2_7b,2,1.600\n" * 3)
    [warning] = told()
    assert warning.startswith("warning: runs.csv:3: column inter_node_gbps: 1.6 is unusually low")


ADDED = {"id": "a", "preset": "llama2_7b", "step_s": 2.125, "fabric": "=1+1", "sp": True}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE, "utf-8"),
        (TABLE.replace("\n", "\r\n").rstrip(), "utf-8-sig"),
        (TABLE.replace(",", "\t"), "utf-16"),
        ("sep=;\n" + TABLE.replace(",", ";").replace(".", ",").replace("lab", "Köln"), "cp1252"),
        (
            "Our runs\n\n" + TABLE.replace("step_s", "Step (s)").replace("oom", "oom,note") * 2,
            "utf-8",
        ),
    ],
)
def test_rows_are_added_to_a_table_however_it_was_saved(text, encoding):
    before = runs_of(text, encoding)
    Path("runs.csv").write_bytes(with_rows(Path("runs.csv"), [ADDED]))
    *kept, added = read_runs("runs.csv")
    assert (meaning(kept), kept[0].source) == (meaning(before), before[0].source)
    assert (added.id, added.step_s, added.spec.mesh.fabric) == ("a-2", 2.125, "=1+1")
    assert files.decoded(Path("runs.csv").read_bytes()).startswith(text[:6])


@settings(max_examples=30)
@given(st.text("=+-@'\",; ab", min_size=1).filter(lambda text: text.strip()))
def test_text_that_is_written_is_no_formula_and_reads_back(text):
    data = with_rows(Path("new.csv"), [ADDED | {"source": text}])
    _, row = csv.reader(data.decode().splitlines())
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in row)
    assert runs_of(data.decode())[0].source == text.strip()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "no header"),
        ("device,dtype,m,n,k,time_us\nh100,bf16,1,1,1,1\n", "no header"),
        (TABLE.split("\n")[0], "no rows"),
        (TABLE + TABLE.replace("lab", "other"), "over the limit of 3 rows"),
    ],
)
def test_other_files_are_refused(text, said, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROWS", 3)
    with pytest.raises(InputError, match=said):
        runs_of(text)
