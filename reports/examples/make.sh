#!/bin/sh
# Make the example reports again, from an empty cost table.
set -eu
cd "$(dirname "$0")/../.."
out=reports/examples
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export HARNESS_COSTS="$scratch/costs.sqlite"

rm -f "$out"/llama3_70b* "$out"/compare_gpus.* "$out"/sweep.*
harness plan specs/llama3_70b.toml --set train.framework=megatron --set train.global_batch=256 \
  --why "tp=8,pp=1,zero=1" --out "$out"
harness plan specs/compare_gpus.toml --top 3 --out "$out"
harness run specs/sweep.toml --budget 20 --out "$out"
