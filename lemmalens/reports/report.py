"""A report as data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lemmalens.core.claims import Claim
from lemmalens.core.documents import plain, to_json
from lemmalens.core.errors import require_choice
from lemmalens.core.files import staged_folder
from lemmalens.reports.exhibits import Exhibit

FORMAT_VERSION = 1
FOLDER_KIND = "run"


@dataclass(frozen=True)
class Section:
    """Claims with the exhibits that bear on them. `text` is plain; a blank line starts a paragraph."""

    title: str
    text: str = ""
    claims: Sequence[Claim] = ()
    exhibits: Sequence[Exhibit] = ()


@dataclass
class Report:
    """`data` holds results for programs to read. `timings` is the only place for what varies between runs.

    `attachments` maps a path inside the run folder, such as "checkpoints/causal", to what writes it there.
    """

    title: str
    question: str
    sections: list[Section] = field(default_factory=list)
    command: str = ""
    configuration: dict[str, Any] = field(default_factory=dict)
    seeds: Sequence[int] = ()
    data: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    timings: dict[str, float] = field(default_factory=dict)
    attachments: Mapping[str, Callable[[Path], object]] = field(default_factory=dict)

    @property
    def claims(self) -> list[Claim]:
        return [claim for section in self.sections for claim in section.claims]

    def claim(self, id: str) -> Claim:
        by_id = {claim.id: claim for claim in self.claims}
        require_choice("claim", id, by_id)
        return by_id[id]

    def save(self, folder: str | Path) -> Path:
        """Write the run folder, and return the path of its HTML page."""
        with staged_folder(Path(folder), FOLDER_KIND) as staging:
            document = {"format_version": FORMAT_VERSION, "claims": plain(self.claims), "data": self.data}
            (staging / "report.json").write_text(to_json(document))
            for name, write in self.attachments.items():
                write(staging / name)
        return Path(folder) / "report.html"
