"""Where a report and its companions go, and how they get there."""

import os
import re
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote

from harness.errors import InputError
from harness.report.result import Result
from harness.spec.schema import Spec


def report_path(spec: Spec, out: str | os.PathLike[str]) -> Path:
    suffix = safe_name("-".join(spec.source.overrides.values()), 80)
    return Path(out) / f"{spec.source.path.stem}{'-' * bool(suffix)}{suffix}.md"


def beside(report: Path, name: str) -> Path:
    return report.with_name(f"{report.stem}.{name}")


def mesh_prefix(spec: Spec) -> str:
    """Keeps apart the files of several meshes."""
    return f"{safe_name(spec.mesh.name, 30)}." if spec.mesh.name else ""


def export_path(result: Result, out: str | os.PathLike[str]) -> Path | None:
    if not (export := result.planned and result.planned.export):
        return None
    name = mesh_prefix(result.spec) + export.framework + export.trainer.SUFFIX
    return beside(report_path(result.spec, out), name)


def write_exports(result: Result, out: str | os.PathLike[str]) -> None:
    for each in result.meshes or (result,):
        if each.planned and each.planned.export and (path := export_path(each, out)):
            write_file(path, each.planned.export.text)


def safe_name(text: str, most: int) -> str:
    """Part of a file's name. Two texts never share one."""
    safe = re.sub(r"[^A-Za-z0-9_.=-]+", "_", text)
    if safe != text or len(safe) > most:
        return f"{safe[: most - 20]}-{sha256(text.encode(errors='replace')).hexdigest()[:8]}"
    return safe


def write_file(path: Path, content: str | bytes) -> Path:
    """Whole or not at all, so that a failure leaves the last report as it was."""
    draft = path.with_name(f".{os.getpid()}.tmp")
    data = content.encode(errors="replace") if isinstance(content, str) else content
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"{path}: cannot write it: {error.strerror}.\n  Name another folder with --out."
        ) from None
    return path


class Attachments:
    """The files beside a report. None is written until all of them have been made."""

    def __init__(self, report: Path, prefix: str = "") -> None:
        self.report, self.prefix = report, prefix
        self.contents: dict[Path, str | bytes] = {}

    def of_mesh(self, spec: Spec) -> "Attachments":
        own = Attachments(self.report, mesh_prefix(spec))
        own.contents = self.contents
        return own

    def link(self, label: str, name: str, content: str | bytes) -> str:
        path = beside(self.report, self.prefix + name)
        self.contents[path] = content
        return f"[{label}]({quote(os.fsencode(path.name), '=')})"

    def picture(self, label: str, name: str, png: bytes) -> str:
        return "!" + self.link(label, f"{name}.png", png)
