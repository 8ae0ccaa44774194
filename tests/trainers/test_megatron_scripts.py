"""Reading Megatron's launch scripts. bash is the oracle for the words that a command is given."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import harness
from harness.errors import InputError
from harness.tabular.saved import SavedFile
from harness.trainers.megatron.read import read
from harness.trainers.megatron.shell import Shell

MODEL = """--num-layers 8 --hidden-size 256 --num-attention-heads 8 --seq-length 64 \
--micro-batch-size 1 --global-batch-size 32 --vocab-size 1024"""
RUN = f"torchrun --nproc_per_node 8 pretrain_gpt.py {MODEL}"
TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
EXPERTS = "--num-experts 8 --swiglu"

FOLLOWED = {
    "arrays": """
        A=(--a 1  # the first
           --b "two words" '$c')
        A+=(--d=$((2 * (3 + 4) / 5)))
        EMPTY=()
        torchrun "${A[@]}" ${A[1]} "${EMPTY[@]}" ${#A[@]} ${A[*]} "$@"
    """,
    "strings": """
        N=2
        ARGS="
            --a $N \\
            --b ${N}k
            $N ${N}
        "
        ARGS="$ARGS --c"; ARGS+=" --d=\\"4\\""
        torchrun $ARGS "x $N" 'y'$N a\\ b 2>&1 --after | tee /dev/null
    """,
    "defaults": """
        : ${A:=1} "${B:=2}"
        C=${C:-${D:-3}}; E=${1:-4}; F=""; export G="${F:-5}" H=Big
        if [ -z "$I" ]; then I=6; fi
        [ -z ${J} ] && J=7
        K=${K:-"--k 8"}
        torchrun $A $B $C $E $G ${F-9} ${A:+--on} ${F:+--off} ${H,,} $I $J $K ${A:?unset}
    """,
    "arithmetic": """
        A=6; B=$(( A * $A - ${A} % 4 )); ((C = B / 2)); ((C += 1)); D=$[A+1]
        if (( C > 10 && A == 6 )); then E=big; else E=small; fi
        torchrun $B $C $D $E $((2**10)) --x=$((A*2))
    """,
    "conditions": """
        SIZE=7B; N=4
        if [ $SIZE = 1B ]; then A=1; elif [[ "$SIZE" == 7* && $N -gt 2 ]]; then A=2; else A=3; fi
        if [ "$N" -eq 1 -o ! "$SIZE" != "7B" ]; then B=1; fi
        case $SIZE in 1B|3B) C=1;; "7B") C=2; D=3;; *) exit 1;; esac
        test $N -lt 2 || E=1
        ON=true; if $ON; then F=1; fi
        if ! [ -n "$SIZE" ]; then exit; fi
        torchrun $A $B $C $D $E $F
    """,
    "functions and loops": """
        add() { local flag=$1; ARGS="$ARGS --$flag ${2:-0}"; return; ARGS=; }
        ARGS=""
        for name in a b c; do if [ $name = b ]; then continue; fi; add $name; done
        add d 1
        function main { torchrun $ARGS "$@"; }
        main --e
    """,
    "eval and bash -c": """
        export N=1
        CMD="torchrun --a 'x y' \\
             --b $N"
        eval $CMD
        bash -c "cd / && export M=2 && $CMD --c \\$M"
        sh -c 'torchrun --d $N $1' sh 5
    """,
    "comments": """
        # torchrun --no
        echo "torchrun --no" > /dev/null
        X=1 torchrun --a 1 `# why` \\
            --b 2#3 \\
            --c  # --no
    """,
    "a here-document": """
N=2
read -r -d '' CMD <<EOF
torchrun --a $N \\
  --b ${N}0
EOF
cat <<EOF > /dev/null
torchrun --no
EOF
$CMD
    """,
}


def reading_of(text):
    return read(SavedFile(Path("run.sh"), text if isinstance(text, bytes) else text.encode()))


def value_of(reading, key):
    table, name = key.split(".")
    return reading.tables.get(table, {}).get(name)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("name", FOLLOWED)
def test_a_command_gets_the_words_that_bash_gives_it(name):
    Path("torchrun").write_text('#!/bin/sh\nprintf "%s|" "$@"; echo')
    Path("torchrun").chmod(0o755)
    script = FOLLOWED[name].replace(" | tee /dev/null", " | cat")
    env = {"PATH": f"{Path.cwd()}:{os.defpath}"}
    done = subprocess.run([shutil.which("bash"), "-c", script], env=env, capture_output=True)
    shell = Shell({})
    assert shell.read(script) is None
    runs = [words[1:] for words in shell.commands if words[0] == "torchrun"]
    assert runs
    assert ["|".join([*words, ""]) for words in runs] == done.stdout.decode().splitlines()


@pytest.mark.parametrize(
    ("before", "flags", "unknown"),
    [
        ("", f"{TP} $TP", {"plan.tp": "$TP is not set"}),
        ("TP=$1", f"{TP}=$((TP * 2))", {"plan.tp": "$1 is not set"}),
        ("PP=$(touch ran)", f"{PP} $PP", {"plan.pp": "output of `$(touch ran)`"}),
        ("PP=1; if [ -f big ]; then PP=2; fi", f"{PP} $PP", {"plan.pp": "`[ -f big ]`"}),
        ("case $1 in a) PP=1;; *) PP=2;; esac", f"{PP} $PP", {"plan.pp": "case $1"}),
        ("PP=1; while more; do PP=2; done", f"{PP} $PP", {"plan.pp": "`more`"}),
        (
            'A=(--bf16); [ "$F" = 1 ] && A+=(--fp8-format e4m3)',
            "${A[@]}",
            {"train.matmul_dtype": "$F"},
        ),
        ('A="--bf16"; if has; then A="$A --swiglu"; fi', "$A", {"model.family": "`has`"}),
        ("", "${FP8:+--fp8-format hybrid}", {"train.matmul_dtype": "$FP8"}),
        ("source sizes.sh", "$MORE", {"plan.tp": "sizes.sh is not read"}),
        ("", "$(cat flags)", {"plan.zero": "cat flags"}),
        ("for PP in 1 2; do", f"{PP} $PP; done", {"plan.pp": "differs between the runs"}),
    ],
)
def test_what_needs_running_is_unknown(before, flags, unknown):
    reading = reading_of(f"{before}\n{RUN} {flags}\n")
    [(key, why)] = unknown.items()
    assert why in reading.unknown[key]
    assert value_of(reading, key) is None
    assert (value_of(reading, "model.layers"), value_of(reading, "train.seq")) == (8, 64)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "script",
    [
        f'[ $# -lt 1 ] && exit 1\ncd "$(dirname "$0")" || exit\n{RUN} {TP} 2',
        f"if [ -f a ]; then TP=2; else TP=2; fi\n{RUN} {TP} $TP",
        f"if [ -f a ]; then TP=2; else echo no; exit 1; fi\n{RUN} {TP} $TP",
        f"if [ $RANK = 0 ]; then {RUN} {TP} 2 | tee log; else {RUN} {TP} 2; fi",
        f"source venv/bin/activate\n{RUN} {TP} 2 --save $1 --lr $LR --train-iters $N $EXTRA",
        f'A="{TP} 2"; if [ -d ckpt ]; then A="$A --load ckpt"; fi\n{RUN} $A',
        f"{RUN} {TP} 4 --tensor_model_parallel_size=2",
        f"#!/bin/bash\r\nTP=2\r\n{RUN} \\ \r\n  {TP} $TP\r\n".encode("utf-8-sig"),
        f"TP=2\n{RUN} {TP} $TP".encode("utf-16"),
        f"{MODEL}\n{TP} 2\n",
        f'echo "----- arguments -----"\n{RUN} {TP} 2',
        f"{RUN} \\\n {TP} 2 \\\n",
    ],
)
def test_what_does_not_matter_leaves_no_doubt(script):
    reading = reading_of(script)
    assert (value_of(reading, "plan.tp"), reading.unknown, reading.unmodelled) == (2, {}, ())


@pytest.mark.parametrize(
    ("launcher", "mesh", "devices"),
    [
        ("torchrun --nproc_per_node=4", (1, 4), 4),
        ("python -m torch.distributed.launch --nnodes 2:2 --nproc-per-node 8", (2, 8), 16),
        ("deepspeed --num_nodes 3 --num_gpus 2", (3, 2), 6),
        ("srun -N2 --ntasks-per-node=4 python", (2, 4), 8),
        ("srun --nodes 2 --ntasks 8 python", (2, 4), 8),
        (
            "#SBATCH -N 4\n#SBATCH --ntasks-per-node=1\n#SBATCH --gres=gpu:h100:8\nsrun $GO",
            (4, 8),
            32,
        ),
        ("#SBATCH --nodes=4\nsrun torchrun --nnodes $SLURM_NNODES --nproc-per-node 2", (4, 2), 8),
        ("#SBATCH -N 4 --gpus-per-node 8\nsrun torchrun $DISTRIBUTED", (4, 8), 32),
        ("mpirun -np 16 python", (None, None), 16),
        ("torchrun --nnodes $NODES --nproc-per-node 8", (None, 8), None),
        ("#SBATCH --nodes=4\nsrun python", (None, None), None),
        ("python", (None, None), None),
    ],
)
def test_the_launcher_gives_the_mesh(launcher, mesh, devices):
    reading = reading_of(f"{launcher} pretrain_gpt.py {MODEL}")
    assert (value_of(reading, "mesh.nodes"), value_of(reading, "mesh.devices_per_node")) == mesh
    assert (reading.devices, value_of(reading, "mesh.device")) == (devices, None)


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("", "train.dtype", "fp32"),
        ("--swiglu", "model.ffn", 640),
        ("--num-query-groups 2", "model.kv_heads", 8),
        ("--vocab-size 1000", "model.vocab", 1024),
        (f"--vocab-size 1001 {TP} 2", "model.vocab", 1001),  # which harness pads to 1,024 too
        (f"{PP} 2 --num-layers-per-virtual-pipeline-stage 1", "plan.vpp", 4),
        (
            f"{PP} 2 --pipeline-model-parallel-layout 'Et|(t*3|)*2,t,L'",
            "plan.stage_layers",
            [1, 3, 3, 1],
        ),
        (f"{PP} 3 --decoder-last-pipeline-num-layers 2", "plan.stage_layers", [3, 3, 2]),
        (f"{PP} 3 --account-for-embedding-in-pipeline-split", "plan.stage_layers", [2, 3, 3]),
        ("--recompute-activations", "plan.recompute", "selective"),
        ("--deepspeed --zero-stage 2 --checkpoint-activations", "plan.zero", 2),
        ("--data-parallel-sharding-strategy optim_grads", "plan.zero", 0),
        (f"{EXPERTS} {TP} 2 --expert-model-parallel-size 4", "plan.etp", 2),
        ("--window-size 7,0 --window-attn-skip-freq 3", "model.full_pattern", [False, False, True]),
    ],
)
def test_flags_mean_what_they_do_to_megatron(flags, key, value):
    reading = reading_of(f"{RUN} {flags}")
    assert value_of(reading, key) == value
    assert harness.load_spec(reading.tables).train.framework == "megatron"


def test_the_number_of_devices_may_come_later():
    flags = MODEL.replace("--global-batch-size 32", "--use-distributed-optimizer")
    reading = reading_of(f"python x.py {flags} {TP} 2 --num-distributed-optimizer-instances 2")
    assert value_of(reading, "train.global_batch") is None
    assert reading.given_devices(16) == {"train": {"global_batch": 8}, "plan": {"zero_group": 4}}


def test_flags_that_are_not_modelled_are_listed():
    quiet = "--lr 1 --log-interval 1 --save x --data-path y --eval-iters 0 --softmax-type vanilla"
    costly = "--fp32-residual-connection --my-own-kernel --recompute-modules gdn"
    assert reading_of(f"{RUN} {quiet} {costly}").unmodelled == (*costly.split()[:-1],)


def test_flags_after_the_end_of_the_command_are_named():
    reading = reading_of(f"{RUN} \\\n # --fp16 \\\n {TP} 2\n")
    assert value_of(reading, "plan.tp") == 1
    assert f"{TP} and the flags after it are not read" in reading.notes[0]


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ("--hybrid-override-pattern M-M*", "Mamba"),
        ("--num-experts 8", "without a gate"),
        ("--multi-latent-attention", "latent attention without experts"),
        (f"{EXPERTS} --moe-layer-freq 2", "dense layers between"),
        (f"{EXPERTS} --moe-shared-expert-intermediate-size 100", "shared expert"),
    ],
)
def test_a_model_that_no_family_has_is_not_approximated(flags, why):
    reading = reading_of(f"{RUN} {flags}")
    assert "model" not in reading.tables
    assert why in reading.unknown["model"]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"{RUN} \\\n {TP} two", f"run.sh:2: {TP} is 'two', not a whole number"),
        (f"{RUN} {PP} 0", "not a number above 0"),
        (f"{RUN} {PP} 3 --num-layers-per-virtual-pipeline-stage 2", "does not divide 8 layers"),
        (f"{RUN} {PP} 2 --pipeline-model-parallel-layout 't*999999999'", "not a layout"),
        (f"{RUN} {EXPERTS} --moe-layer-freq '[1]*999999999'", "list of 0 and 1"),
        (f'A="{MODEL}', "cannot be read as bash"),
        (f"A=({MODEL})", "passes them to no command"),
        (f"f() {{ f; }}; f; {RUN}", "nested too deeply"),
        ("A=ab\n" + "A=$A$A\n" * 40 + RUN, "too long to follow"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_faulty_script_is_refused(script, message):
    with pytest.raises(InputError) as refused:
        reading_of(script)
    assert message in str(refused.value)
