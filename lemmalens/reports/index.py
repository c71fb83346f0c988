"""One page with the claims and verdicts of many reports."""

import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from lemmalens.core.errors import LemmaLensError
from lemmalens.core.files import write_atomically
from lemmalens.reports.markdown import claims_table, escape, table
from lemmalens.reports.report import Report
from lemmalens.reports.wording import MEANINGS, tally

_MARK = "<!-- Written by `lemmalens report --index`; edits will be lost. -->"


def check_index(path: Path) -> None:
    """Refuse to replace a file that is not an index of ours."""
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(_MARK.encode())):
        raise LemmaLensError(f"{path} is not an index written by lemmalens; move it or choose another --index.")


def write_index(reports: Mapping[Path, Report], path: Path) -> None:
    """`reports` is keyed by run folder."""
    check_index(path)
    overview, details = [], []
    for folder, report in reports.items():
        base = quote(Path(os.path.relpath(folder, path.parent)).as_posix(), errors="surrogateescape")
        link = f"[{escape(report.title)}]({base}/report.md)"
        counts = [sum(claim.verdict is verdict for claim in report.claims) for verdict in MEANINGS]
        overview.append([link, *(str(count or "") for count in counts)])
        details += [f"## {link}", f"{escape(report.question)} ([HTML]({base}/report.html), [JSON]({base}/report.json))"]
        details += [claims_table(report)] if report.claims else []
    blocks = [
        f"{_MARK}\n# Claims and verdicts",
        tally([claim for report in reports.values() for claim in report.claims]),
        table(["Report", *(verdict.title() for verdict in MEANINGS)], overview),
        "\n".join(f"- **{verdict}**: {meaning}" for verdict, meaning in MEANINGS.items()),
    ]
    write_atomically(path, "\n\n".join(blocks + details) + "\n")
