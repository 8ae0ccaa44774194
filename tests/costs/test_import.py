import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import InputError
from harness.costs.importing import Given, op_rows, read_files, read_measurements
from harness.costs.rows import collective_row, from_data, to_data
from harness.costs.table import CostTable
from harness.measure.job import jobs_of
from harness.tabular import files
from support import command, instance_of, tensor

SAMPLES = Path(__file__).with_name("samples")
GEMM = (SAMPLES / "gemm.csv").read_text()
LOG = (SAMPLES / "nccl.log").read_text()
HEADER = "device,dtype,m,n,k,time_us\n"
H100 = "h100-sxm-80gb"


def saved(content, name="file.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def times(path, **options):
    entries = read_files([path], Given(**options))
    return [(each.row.shape.name, *each.row.shape.sizes, each.row.time_us) for each in entries]


def weight(*shape):
    return tensor(*shape, dtype="bf16", parameter=True)


@pytest.mark.parametrize(
    ("function", "shapes", "args"),
    [
        ("F.linear", [(64, 32), (16, 32)], {}),
        ("torch.bmm", [(3, 8, 32), (3, 32, 16)], {}),
        ("F.scaled_dot_product_attention", [(2, 4, 16, 8)] * 3, {}),
        (
            "F.scaled_dot_product_attention",
            [(2, 4, 16, 8), (2, 2, 16, 8), (2, 2, 16, 8)],
            {"is_causal": True, "enable_gqa": True},
        ),
        ("F.gelu", [(64, 128)], {}),
        ("torch.add", [(64, 128)] * 2, {}),
        ("F.softmax", [(64, 128)], {"dim": -1}),
        ("F.rms_norm", [(64, 128)], {"normalized_shape": [128], "weight": weight(128)}),
    ],
)
def test_an_imported_op_has_the_work_of_the_real_one(function, shapes, args):
    for job in jobs_of(instance_of(function, *(weight(*each) for each in shapes), **args)):
        real = job.record()
        named = [real.shape.name] if real.shape.kind == "pointwise" else []
        build = getattr(op_rows, f"{real.shape.kind}_row")
        row = build(*named, real.shape.sizes, "bf16", real.key.direction, "eager")
        assert (row.category, row.flops, row.bytes) == (real.category, real.flops, real.bytes)


def test_back_ends_are_kept_apart_under_one_signature():
    older, newer, *_ = read_measurements(SAMPLES / "attention.csv")
    assert (older.device, older.software) == (H100, {"source": "lab"})
    assert older.row.shape == ("attention", "fa2", (2, 32, 8, 4096, 128, 1))
    assert older.row.key != newer.row.key
    assert older.row.key.signature == newer.row.key.signature


def test_a_collective_has_one_key_wherever_it_comes_from():
    row = read_measurements(SAMPLES / "collectives.csv")[0].row
    assert row == collective_row("all_reduce", 8, 16, 2.0**20, time_us=38.5)


@pytest.mark.parametrize(
    "content",
    [
        GEMM.encode("utf-8-sig"),
        GEMM.encode("utf-16"),
        GEMM.encode("utf-16-be"),
        GEMM.replace("time_us", "Time (µs)").encode("cp1252"),
        GEMM.replace("\n", "\r\n"),
        GEMM.replace("\n", "\r"),
        GEMM.replace(",", "\t"),
        GEMM.replace(",", " , "),
        GEMM.replace(",", ";"),
        "sep=;\n" + GEMM.replace(",", ";").replace(".", ","),
        GEMM.replace(",", ";").replace(".", ",").replace("1130", "1.130").replace("4096", "4.096"),
        GEMM.replace("1130.5", '"1,130.5"').replace("11008", '"11,008"'),
        GEMM.replace("4096", "4096.0").replace("61.25", "6.125E+01"),
        "Our products, by device\n,,,\n\n" + GEMM.replace("\n", "\n,,,,,,,\n\n# checked\n"),
        GEMM.replace("\n", ",owner\n"),
        GEMM + GEMM,
        GEMM.upper().replace("LAB", "lab"),
        GEMM.replace("bf16", "torch.bfloat16").replace("fp16", "half").replace(H100, "H100"),
        GEMM.replace(H100, "NVIDIA H100 80GB HBM3"),
        GEMM.replace("lab", "\x1b[32mｌａｂ\x1b[0m\u200b", 1),
        f"```csv\n{GEMM}```\n",
    ],
    ids=range(21),
)
def test_a_csv_reads_the_same_however_it_was_saved(content):
    assert read_measurements(saved(content)) == read_measurements(SAMPLES / "gemm.csv")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (HEADER + "h100,bf16,1,1,1,nan", ":2: time_us is NaN"),
        (HEADER + "h100,bf16,1,1,1,inf", ":2: time_us is infinite"),
        (HEADER + "h100,bf16,1,1,1,0", ":2: time_us is zero"),
        (HEADER + "\nh100,bf16,1,1,1,-2.5", ":3: time_us is negative"),
        (HEADER + "h100,bf16,1,1,1", ":2: time_us is empty"),
        (HEADER + "h100,bf16,0,1,1,2", ":2: m is zero"),
        (HEADER + "h100,bf16,1,-4,1,2", ":2: n is negative"),
        (HEADER + "h100,bf16,1,1,NaN,2", ":2: k is NaN"),
        (HEADER + "h100,bf16,1,1,1.5,2", "k is '1.5', and must be a whole number"),
        (HEADER + "h100,bf16,1,1,1.07E+09,2", "may have lost digits"),
        (HEADER + "h100,bf16,1,1,1e30,2", "too large"),
        (HEADER + "h100,bf61,1,1,1,2", "Did you mean 'bf16'"),
        (HEADER + ",bf16,1,1,1,2", "device is empty"),
        (HEADER + "h100,bf16,1,1,1,2,5", ":2: the row has 7 cells"),
        (HEADER + 'h100,bf16,1,1,1,"1,250"', "ambiguous"),
        (HEADER.replace(",", ";") + "h100;bf16;1;1;1;1.250", "Write 1250 or 1,2500"),
        (HEADER + 'h100,"bf16,1,1,1,2\n', ":2: not valid CSV"),
        (HEADER, "holds no rows"),
        ("", "holds no rows"),
        ("device,dtype,m,n,time_us\n", ":1: the header lacks k"),
        ("dtype,m,n,k,time_us\n", "give --device"),
        ("device,dtype,m,n,k,M,time_us\n", "two columns are named m"),
        ("dear diary", "no measurements of a known form"),
        (b"PK\3\4", "save the sheet as CSV"),
        ('{"a": 1}', "neither"),
        ('{"a":\n', ":2: not valid JSON"),
        ('{"benchmarks": [{"name": "a", "stats": {"median": NaN}}]}', "stats.median is NaN"),
        (LOG.replace("20.00   50.00", "  nan   50.00"), ":12: time is NaN"),
        (LOG.replace("50.00       0", "50.00       7"), ":12: the collective gave wrong values"),
        (LOG[: LOG.index("156.86")], ":13: the row is cut short"),
        (re.sub(".*Rank  3.*\n", "", LOG), "not those of all_to_all on 3 ranks"),
        (re.sub(".*Rank.*\n", "", LOG), "ranks are not listed"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_bad_input_is_refused_by_name_and_nothing_is_imported(content, words):
    status, _, err = command("costs", "import", SAMPLES / "gemm.csv", saved(content))
    assert (status, err.startswith("error: file.csv"), err.count("\n")) == (2, True, 2)
    assert words in err
    assert not CostTable().path.exists()


def test_the_limit_counts_rows_and_is_met_before_any_is_read(monkeypatch):
    monkeypatch.setattr(files, "MAX_ROWS", 4)
    assert len(times(saved(GEMM + "\n" * 9))) == 4
    with pytest.raises(InputError, match="limit of 4 rows"):
        times(saved(GEMM.replace("61.25", "nan") + "lab,h100,bf16,1,1,1,1,1"))


def test_repeats_are_merged_by_their_median():
    rows = "".join(f"h100,bf16,8,8,8,{time_us}\n" for time_us in (10, 90, 11))
    [found] = read_measurements(saved(HEADER + rows))
    assert (found.row.time_us, found.row.samples) == (11, 3)
    assert found.row.error > 0


def test_repeating_an_import_leaves_every_byte():
    paths = [*SAMPLES.iterdir(), saved(GEMM.replace("61.25", "70"))]
    words = "costs", "import", *paths, "--collective", "all_gather", "--json"
    first = command(*words).json
    before = CostTable().path.read_bytes()
    again = command(*words).json
    assert (again["new"], again["replaced"], again["unchanged"]) == (0, 0, first["new"])
    assert CostTable().path.read_bytes() == before


def test_a_changed_time_replaces_its_row_and_dates_only_its_set():
    command("costs", "import", SAMPLES / "gemm.csv")
    before = CostTable().sets()
    assert command("costs", "import", saved(GEMM.replace("158", "9")), "--json").json["replaced"]
    assert [each in before for each in CostTable().sets()] == [False, True]


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        " 0: ",
        "[1,0]<stdout>:",
        "    [1,0]<stdout>:",
        "[0] ",
        "> ",
        "2026-03-01T10:00:00.5Z gpu-7: ",
    ],
)
def test_an_nccl_log_of_several_collectives(prefix):
    path = saved("".join(prefix + line for line in LOG.splitlines(keepends=True)))
    assert times(path) == [
        ("all_reduce", 2, 2, 1_000_000, 20),
        ("all_reduce", 2, 2, 8_000_000, 50),
        ("all_to_all", 4, 2, 8_000_000, 400),
        ("all_to_all", 4, 2, 25_000_000_000, 12_500_000),
    ]
    assert read_measurements(path)[0][:2] == (H100, {"source": "nccl-tests", "nccl": "2.28.3"})


@pytest.mark.parametrize("label", ["[0] ", "[1,0]<stdout>:", "[prterun-first-7@1,0]<stdout>: "])
def test_mpi_labels_each_flushed_piece_of_a_row(label):
    pieces = re.sub(r"( -1|\.\d\d       0)(?= )", lambda end: end[0] + label, LOG)
    text = "".join(label + line for line in pieces.splitlines(keepends=True))
    assert text.splitlines()[11].count(label) == 3
    assert times(saved(text)) == times(SAMPLES / "nccl.log")


def nccl_log(program, ranks, share, lost=None, gpu="NVIDIA H200", per_process=1):
    """A test on hosts of eight, at an algbw of 200 GB/s. `share` is its busbw over that."""
    lines = [
        f"# Collective test starting: {program}",
        f"# nThread 1 nGpus {per_process} minBytes 8",
    ]
    lines += [
        f"#  Rank {rank:2} Group  0 Pid 5 on host{rank // 8} device {rank % 8} [0000:01:00] {gpu}"
        for rank in range(ranks)
        if rank != lost
    ]
    lines.append("# size count type redop root time algbw busbw #wrong")
    return saved("\n".join([*lines, f"8000000 1 float sum -1 40.0 200.00 {200 * share:.2f} 0\n"]))


@settings(max_examples=30)
@given(st.sampled_from([16, 24, 64, 512]), st.integers(0, 511), st.booleans(), st.booleans())
def test_a_lost_rank_line_is_never_silent(ranks, line, is_last, is_ring):
    test = ("all_reduce_perf", ranks, 2 - 2 / ranks) if is_ring else ("sendrecv_perf", ranks, 1)
    whole = command("costs", "import", nccl_log(*test))
    assert (whole.status, whole.err, times(nccl_log(*test))[0][1:3]) == (0, "", (ranks, 8))
    lost = command("costs", "import", nccl_log(*test, ranks - 1 if is_last else line % ranks))
    assert "Rank line" in lost.err


def test_a_host_with_fewer_ranks_is_read_and_a_process_with_fewer_is_not():
    path = nccl_log("all_gather_perf", 15, 14 / 15)
    assert (command("costs", "import", path).err, times(path)[0][1:3]) == ("", (15, 8))
    with pytest.raises(InputError, match="lack rank 7"):
        times(nccl_log("sendrecv_perf", 8, 1, lost=7, per_process=8))


@pytest.mark.parametrize(("gpus", "threads"), [(8, 1), (1, 8), (2, 2)])
def test_a_process_of_nccl_json_drives_several_ranks(gpus, threads):
    document, ranks = json.loads((SAMPLES / "nccl.json").read_text()), 2 * gpus * threads
    document["config"] |= {"ngpus": gpus, "nthreads": threads}
    document["results"][1]["out_of_place"] |= {"alg_bw": 90.0, "bus_bw": 90 - 90 / ranks}
    assert times(saved(json.dumps(document)))[0][1:3] == (ranks, gpus * threads)
    del document["config"]["devices"][1]
    with pytest.raises(InputError, match="bandwidths are not those"):
        times(saved(json.dumps(document)))


@pytest.mark.parametrize(
    ("gpu", "device", "said"),
    [
        ("AMD Instinct MI300X VF", "mi300x", ""),
        ("AMD Instinct MI300X HF", "amd-instinct-mi300x-hf", "again with --device mi300x."),
        ("Abacus 2", "abacus-2", ""),
    ],
)
def test_a_clouds_name_for_a_device_is_known_or_questioned(gpu, device, said):
    err = command("costs", "import", nccl_log("sendrecv_perf", 8, 1, gpu=gpu)).err
    assert (said in err, bool(err), CostTable().sets()[0].device) == (True, bool(said), device)


ATTENTION = "batch,heads,kv_heads,seq,head_dim,causal", "2,32,8,512,64,1"


@pytest.mark.parametrize(
    ("header", "cells", "theirs"),
    [
        ("m,n,k,batch", "8,8,8,64", "m,n,k,Batch Size"),
        ("m,n,k,pass", "8,8,8,bwd", "m,n,k,direction"),
        (*ATTENTION, "bs,num_heads,num_kv_heads,seqlen,head_size,is_causal"),
    ],
)
def test_columns_are_read_by_their_usual_names(header, cells, theirs):
    ours, other = (
        read_measurements(saved(f"device,dtype,{names},time_us\nh100,bf16,{cells},90"))
        for names in (header, theirs)
    )
    assert ours == other


@pytest.mark.parametrize(
    ("header", "cells", "ignored", "sizes"),
    [
        ("m,n,k,groups", "8,8,8,4", "groups", (1, 8, 8, 8)),
        ("m,n,k,bacth", "8,8,8,4", "bacth", (1, 8, 8, 8)),
        ("m,n,k,batch_size,batch", "8,8,8,4,2", "batch_size", (2, 8, 8, 8)),
        ("m,n,k,batch_size,seq_len,num_heads", "8,8,8,4,2,2", "batch_size", (1, 8, 8, 8)),
        ("op,rows,cols,batch", "gelu,8,8,4", "batch", (8, 8)),  # which other forms have
    ],
)
def test_a_column_that_is_ignored_is_named(header, cells, ignored, sizes):
    path = saved(f"device,dtype,{header},time_us\nh100,bf16,{cells},90")
    err = command("costs", "import", path).err
    assert re.match(f"warning: file.csv:1: .*{ignored!r}", err)
    assert CostTable().entries()[0].row.shape.sizes == sizes


def test_an_old_log_needs_its_collective_named_rightly():
    path = SAMPLES / "nccl_old.log"
    assert times(path, collective="AllGather") == [("all_gather", 2, 2, 4_000_000, 40)]
    with pytest.raises(InputError, match="Give --collective"):
        times(path)
    with pytest.raises(InputError, match="not those of all_reduce"):
        times(path, collective="all_reduce")


def test_nccl_json():
    expected = [("reduce_scatter", 2, 1, 4096, 17.5), ("reduce_scatter", 2, 1, 8192, 19)]
    assert times(SAMPLES / "nccl.json") == expected


def test_foreign_benchmarks_are_cases_that_change_no_estimate():
    command("costs", "import", SAMPLES / "benchmark.json")
    [entry] = CostTable().entries()
    assert (entry.device, entry.row.call) == ("cpu-acme-9000", "test_it.py::test_sort[100]")
    assert (entry.row.time_us, entry.row.samples) == (250, 40)
    assert CostTable().known(entry.device) == ([], {})


def own_benchmark():
    row = replace(read_measurements(SAMPLES / "gemm.csv")[0].row, spread=0.01, samples=9)
    extra = {"device": H100, "software": {"torch": "2.13"}, "measurement": to_data(row)}
    return row, json.dumps({"benchmarks": [{"extra_info": extra}]})


def test_our_own_benchmarks_come_back_whole():
    row, text = own_benchmark()
    assert read_measurements(saved(text)) == [(H100, {"torch": "2.13"}, row)]


@pytest.mark.parametrize(
    ("name", "value"),
    [("time_us", -1), ("time_us", 0), ("time_us", None), ("flops", "x"), ("sizes", [1])],
)
def test_a_row_from_outside_is_checked(name, value):
    with pytest.raises(ValueError, match=name):
        from_data(to_data(own_benchmark()[0]) | {name: value})


def test_device_names_or_picks_but_never_pools():
    def devices(path, device):
        return [each.device for each in read_files([path], Given(device))]

    assert devices(saved("dtype,m,n,k,time_us\nbf16,1,1,1,2"), "H100") == [H100]
    assert devices(SAMPLES / "gemm.csv", "A100") == ["a100-sxm-80gb"]
    assert set(devices(SAMPLES / "nccl.log", "Capped H100")) == {"capped-h100"}
    for name, device in [("gemm.csv", "mine"), ("nccl.log", "b200")]:
        with pytest.raises(InputError, match="its times are of"):
            devices(SAMPLES / name, device)


def test_tag_and_fabric():
    paths = SAMPLES / "attention.csv", SAMPLES / "nccl.log"
    command("costs", "import", *paths, "--tag", "june", "--fabric", "ib")
    found = {(each.tag, each.software.get("fabric")) for each in CostTable().sets()}
    assert found == {("june", None), ("june", "ib")}


SPLICES = [b"", b"\n", b'"', b",", b";", b"\0", b"\xff", b"-", b"nan", b"1e999", b"0", b"9" * 5000]
SPLICES += [b"null", b"[]", b"{}", b"true", b"\\ud800", b" ", b"#", b".", "²".encode()]
MUTATIONS = st.lists(st.tuples(st.integers(0, 9999), st.sampled_from(SPLICES)), max_size=3)


@pytest.mark.parametrize("name", [*sorted(p.name for p in SAMPLES.iterdir()), "own", "exported"])
def test_a_mutated_file_is_read_or_refused(name):
    if name == "exported":
        command("costs", "import", SAMPLES / "nccl.json")
        command("costs", "export", "exported.csv")
    path = {"own": saved(own_benchmark()[1]), "exported": Path("exported.csv")}.get(name)
    tokens = re.split(rb'("[^"\n]*"|[\w.]+)', (path or SAMPLES / name).read_bytes())

    @settings(max_examples=25)
    @given(MUTATIONS)
    def check(mutations):
        mutated = list(tokens)
        for at, splice in mutations:
            mutated[at % len(mutated)] = splice
        path = saved(b"".join(mutated), "mutated")
        assert command("costs", "compare", path, path, "--collective", "all_gather").status in (
            0,
            2,
        )

    check()


@pytest.mark.parametrize(
    ("text", "doubted"),
    [
        (f"{HEADER}h100,bf16,8192,8192,8192,1500\n", 0),  # 733 TFLOP/s
        (f"{HEADER}h100,bf16,8192,8192,8192,1.5\n", 1),  # in ms
        (f"{HEADER}h100,fp32,8192,8192,8192,3000\n", 0),  # as TF32
        (f"{HEADER}a100,bf16,8192,8192,8192,1500\n", 1),  # another device's
        (f"{HEADER}abacus,bf16,8192,8192,8192,1.5\n", 0),
        ("device,dtype,op,rows,cols,time_us\nh100,bf16,add,65536,16384,500\n", 1),  # 12.9 TB/s
        (
            "device,collective,ranks,ranks_per_node,bytes,time_us\nh100,all_gather,8,8,999000000,900\n",
            1,
        ),
    ],
)
def test_times_faster_than_the_datasheet_are_questioned(text, doubted):
    outcome = command("costs", "import", saved(text), "--json")
    assert outcome.json["too_fast"] == doubted == ("faster than the device's" in outcome.err)
