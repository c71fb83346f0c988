"""Run folders: writing one, and rendering one again."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath

from lemmalens.core.documents import to_json
from lemmalens.core.errors import LemmaLensError
from lemmalens.core.files import MANIFEST, MANIFEST_VERSION, check_folder, staged_folder, write_atomically
from lemmalens.reports.document import FILE_NAME, dumps, from_document, locate, read_report, to_document
from lemmalens.reports.index import check_index, write_index
from lemmalens.reports.outline import FIGURES
from lemmalens.reports.rendering import PAGE, render_files
from lemmalens.reports.report import FOLDER_KIND, Report


def save(report: Report, folder: Path) -> Path:
    check_folder(folder, FOLDER_KIND)
    document = to_document(report)
    files = {FILE_NAME: (dumps(document) + "\n").encode(), **render_files(from_document(document))}
    for name in report.attachments:
        path = PurePath(name)
        if path.anchor or not path.parts or ".." in path.parts or path.parts[0] in (*files, FIGURES, MANIFEST):
            raise LemmaLensError(f"The attachment {name!r} needs a path of its own inside the run folder.")
    with staged_folder(folder, FOLDER_KIND) as staging:
        for name, write in report.attachments.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            write(staging / name)
        _write(files, staging)
    return folder / PAGE


def render_again(runs: Sequence[Path], out: Path | None = None, index: Path | None = None) -> dict[Path, Report]:
    """Render every form from each report.json, which is not changed. Returns the reports by the paths of their pages.

    Without `out`, the forms go beside a report.json, or for a file `name.json` into the folder `name`.
    """
    if index is not None:
        check_index(index)
    # All are read and checked first, so that one bad run leaves the others as they were.
    reports = {source: read_report(source) for source in map(locate, runs)}
    rendered = {}
    for source, report in reports.items():
        files = render_files(report)
        folder = out or (source.parent if source.name == FILE_NAME else source.with_suffix(""))
        if (folder / FILE_NAME).resolve() == source.resolve():
            _render_in_place(files, folder)
        else:
            with staged_folder(folder, FOLDER_KIND) as staging:
                _write({FILE_NAME: source.read_bytes(), **files}, staging)
        rendered[folder] = report
    if index is not None:
        write_index(rendered, index)
    return {folder / PAGE: report for folder, report in rendered.items()}


def _render_in_place(files: Mapping[str, bytes], folder: Path) -> None:
    if not (folder / MANIFEST).exists():
        _adopt(folder, files)
    kept = {name for name in check_folder(folder, FOLDER_KIND) - files.keys() if not name.startswith(f"{FIGURES}/")}
    with staged_folder(folder, FOLDER_KIND) as staging:
        _write(files, staging)
        # What is not staged is removed, so checkpoints are staged too: as links, which take no room.
        for name in filter(lambda name: (folder / name).is_file(), kept):
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(folder / name, staging / name)
            except OSError:
                shutil.copy2(folder / name, staging / name)


def _adopt(folder: Path, files: Mapping[str, bytes]) -> None:
    """Make a run folder of one that a report.json was copied into. Nothing in it becomes ours to delete."""
    for name, content in files.items():
        path = folder / name
        if os.path.lexists(path) and not (path.is_file() and path.read_bytes() == content):
            raise LemmaLensError(f"{path} is in the way; move it, or name a new folder with --out.")
    same = [name for name in files if (folder / name).exists()]
    manifest = {"format_version": MANIFEST_VERSION, "kind": FOLDER_KIND, "files": same}
    write_atomically(folder / MANIFEST, to_json(manifest))


def _write(files: Mapping[str, bytes], staging: Path) -> None:
    for name, content in files.items():
        (staging / name).parent.mkdir(exist_ok=True)
        (staging / name).write_bytes(content)
