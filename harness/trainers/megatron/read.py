"""Which of Megatron's or NeMo's files this is, by its content, and what it says."""

import re

from harness.tabular.saved import SavedFile
from harness.trainers.megatron.launch_script import read_launch_script
from harness.trainers.megatron.log import read_log
from harness.trainers.megatron.nemo import read_nemo_log
from harness.trainers.megatron.yaml_flags import read_golden_values, read_yaml
from harness.trainers.reading import Reading

_MAX_CONFIG_BYTES = 2**24  # a larger file can only be a log
_NAMES = (
    r"(num.layers|hidden.size|num.attention.heads|seq.length|micro.batch.size"
    r"|(?:tensor|pipeline).model.parallel.size)"
)
_GOLDEN = re.compile(r'"(iteration-time|mem-max-allocated-bytes|lm loss)"\s*:\s*\{')
_AS_FLAG = re.compile(rf"--{_NAMES}\b(?![\"']?:)")
_AS_KEY = re.compile(rf"^[ \t]*[\"']?(?:--)?{_NAMES}[\"']?[ \t]*:(?:\s|$)", re.MULTILINE)


def read(file: SavedFile) -> Reading | None:
    if reading := read_log(file) or read_nemo_log(file):
        return reading
    if len(file.data) > _MAX_CONFIG_BYTES:
        return None
    text = file.text
    if text.lstrip().startswith("{") and _GOLDEN.search(text):
        return read_golden_values(file)
    flags, keys = set(_AS_FLAG.findall(text)), set(_AS_KEY.findall(text))
    # Other trainers' configs have the model's sizes under the same names, but not the layout.
    if len(keys) > max(len(flags), 1) and re.search(
        r"--num.layers[\"']?:|\b(micro.batch|tensor.model.parallel).size[\"']?:", text
    ):
        return read_yaml(file)
    is_python = re.search(r"^(import \w+|from [\w.]+ import )", text, re.MULTILINE)
    is_script = text.startswith("#!") and "python" not in text.partition("\n")[0]
    return read_launch_script(file) if len(flags) > 1 and (is_script or not is_python) else None
