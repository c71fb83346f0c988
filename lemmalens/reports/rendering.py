"""Every form of a report, from what report.json holds and nothing else."""

import html

from lemmalens.core.documents import plain
from lemmalens.reports.document import dumps, from_document, to_document
from lemmalens.reports.latex import claims_table
from lemmalens.reports.markdown import to_markdown
from lemmalens.reports.outline import FIGURES, outline
from lemmalens.reports.page import to_page
from lemmalens.reports.report import FORMAT_VERSION, Report

PAGE = "report.html"


def render_files(report: Report) -> dict[str, bytes]:
    """The content of each file, by its path in the run folder. The caller has checked the certificates."""
    parts = outline(report, for_papers=True)
    files: dict[str, str | bytes] = {
        PAGE: to_page(report, parts, in_folder=True),
        "report.md": to_markdown(report, parts),
        "claims.tex": claims_table(report),
    }
    for item in (item for part in parts for item in part):
        files |= {f"{FIGURES}/{item.name}.{suffix}": content for suffix, content in item.files.items()}
    for claim in report.claims:
        if claim.certificate:
            stored = plain(claim.certificate)
            files[f"certificates/{claim.id}.json"] = dumps({"format_version": FORMAT_VERSION, **stored}) + "\n"
    # A file name that is not UTF-8 reaches us with lone surrogates.
    return {
        name: content if isinstance(content, bytes) else content.encode(errors="backslashreplace")
        for name, content in files.items()
    }


def notebook_frame(report: Report) -> str:
    """The page in a sandboxed frame, so that its styles and script neither touch the notebook nor depend on it."""
    stored = from_document(to_document(report))
    page = to_page(stored, outline(stored, for_papers=False), in_folder=False)
    frame = (
        f'<iframe sandbox="allow-scripts" title="{html.escape(stored.title)}" srcdoc="{html.escape(page)}" '
        'style="width:100%;height:760px;border:1px solid #d5d9de;background:white;resize:vertical"></iframe>'
    )
    return frame.encode(errors="backslashreplace").decode()
