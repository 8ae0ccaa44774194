"""The paths of a report and of the files beside it, and writing them atomically."""

import os
import re
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote

from harness.errors import InputError
from harness.report.result import Result
from harness.spec.schema import Spec


def report_path(spec: Spec, out: str | os.PathLike[str]) -> Path:
    suffix = safe_name("-".join(spec.source.overrides.values()), 80)
    stem = spec.source.path.stem
    return Path(out) / (f"{stem}-{suffix}.md" if suffix else f"{stem}.md")


def beside(report: Path, name: str) -> Path:
    return report.with_name(f"{report.stem}.{name}")


def mesh_prefix(spec: Spec) -> str:
    """The part of a file's name that keeps the files of several meshes apart."""
    return f"{safe_name(spec.mesh.name, 30)}." if spec.mesh.name else ""


def export_path(result: Result, out: str | os.PathLike[str]) -> Path | None:
    if not (export := result.planned and result.planned.export):
        return None
    name = mesh_prefix(result.spec) + export.framework + export.trainer.SUFFIX
    return beside(report_path(result.spec, out), name)


def export_files(result: Result, out: str | os.PathLike[str]) -> dict[Path, str]:
    """The files beside an exported config: other versions' configs, and scripts that launch it."""
    if not (result.planned and result.planned.export and (path := export_path(result, out))):
        return {}
    export = result.planned.export
    files = export.files(path.name.removesuffix(export.trainer.SUFFIX))
    return {path.with_name(name): text for name, text in files.items()}


def write_exports(result: Result, out: str | os.PathLike[str]) -> None:
    for mesh in result.meshes or (result,):
        if mesh.planned and mesh.planned.export and (path := export_path(mesh, out)):
            write_file(path, mesh.planned.export.text)
        for path, text in export_files(mesh, out).items():
            write_file(path, text)


def safe_name(text: str, max_length: int) -> str:
    """The text as part of a file's name. Two different texts never give the same part."""
    safe = re.sub(r"[^A-Za-z0-9_.=-]+", "_", text)
    if safe != text or len(safe) > max_length:
        return f"{safe[: max_length - 20]}-{sha256(text.encode(errors='replace')).hexdigest()[:8]}"
    return safe


def write_file(path: Path, content: str | bytes | Iterable[str]) -> Path:
    """Write a file whole or not at all, so that a failure leaves the last report as it was."""
    draft = path.with_name(f".{os.getpid()}.tmp")
    parts = [content] if isinstance(content, str | bytes) else content
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                for part in parts:
                    file.write(part.encode(errors="replace") if isinstance(part, str) else part)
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
        """A view of these attachments that puts the mesh's prefix on each new file's name."""
        prefixed = Attachments(self.report, mesh_prefix(spec))
        prefixed.contents = self.contents
        return prefixed

    def link(self, label: str, name: str, content: str | bytes) -> str:
        """Attach a file, and return a markdown link to it."""
        path = beside(self.report, self.prefix + name)
        self.contents[path] = content
        return f"[{label}]({quote(os.fsencode(path.name), '=')})"

    def picture(self, label: str, name: str, png: bytes) -> str:
        return "!" + self.link(label, f"{name}.png", png)
