"""A still picture of the attention viewer, for paper and for Markdown."""

import numpy as np

from lemmalens.reports.exhibits import AttentionView, Heatmaps, Panel

_MOST_TOKENS = 22


def opening(view: AttentionView) -> tuple[int, int, str | None, str | None]:
    """Where the viewer starts: the best layer and head by the first score, that score, and its reference."""
    score = next(iter(view.scores), None)
    references = view.prompts[0].references
    reference = score if score in references else next(iter(references), None)
    if score is None:
        return 0, 0, None, reference
    values = np.nan_to_num(np.asarray(view.scores[score]), nan=-np.inf)
    layer, head = np.unravel_index(values.argmax(), values.shape)
    return int(layer), int(head), score, reference


def snapshot(view: AttentionView) -> Heatmaps:
    layer, head, _, name = opening(view)
    prompt = view.prompts[0]
    queries, keys = prompt.tokens, prompt.keys or prompt.tokens
    rows, columns = (queries, keys) if max(len(queries), len(keys)) <= _MOST_TOKENS else (None, None)
    note = view.head_labels[layer][head] if view.head_labels else ""
    title = f"Head {layer}.{head}" + (f": {note}" if note else "")
    panels = [Panel(title, np.asarray(prompt.patterns)[layer, head], rows, columns, "query", "key", view.role)]
    if name is not None:
        reference = np.asarray(prompt.references[name])
        panels.append(Panel(f"Reference: {name}", reference, rows, columns, "query", "key", "optimum"))
    return Heatmaps(view.title, view.caption, panels, "attention weight", square_root=True)
