from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from playwright.sync_api import expect

from lemmalens.reports.exhibits import AttentionPrompt, AttentionView
from lemmalens.reports.report import Report
from lemmalens.tasks.markov_stream import MarkovStream

pytestmark = pytest.mark.browser


def picture(page, panel="model"):
    return page.locator(f"[data-panel={panel}] canvas").evaluate("canvas => canvas.toDataURL()")


def hover(page, query, key, rows, columns):
    matrix = page.locator("[data-panel=model] .matrix")
    box = matrix.bounding_box()
    matrix.hover(position={"x": box["width"] * (key + 0.5) / columns, "y": box["height"] * (query + 0.5) / rows})
    return page.locator(".readout .weight").inner_text()


def choose(tab, **choices):
    for name, label in choices.items():
        tab.page.locator(f"select[name={name}]").select_option(label=str(label))
        tab.settle()


def test_every_control_changes_the_picture(tab, saved):
    page = tab.open(saved / "report.html")
    heads = page.locator(".heads b")
    assert heads.all_inner_texts() == ["1.1", "1.2", "1.0", "0.2", "0.1", "0.0"]
    seen = [picture(page)]
    for choice in ({"layer": 0}, {"head": 0}, {"scale": "linear"}, {"sort": "self"}):
        choose(tab, **choice)
        seen.append(picture(page))
    assert heads.all_inner_texts() == ["0.2", "1.0", "1.1", "0.0", "1.2", "0.1"]
    before = [picture(page, panel) for panel in ("reference", "difference")]
    choose(tab, reference="previous")
    assert not {picture(page, panel) for panel in ("reference", "difference")} & set(before)
    page.locator(".heads label", has_text="1.2").click()
    seen.append(picture(page))
    choose(tab, prompt="long")
    assert len({*seen, picture(page)}) == 7

    rows = page.locator(".residual tbody:visible tr")
    assert rows.last.inner_text().split() == ["is_a", "1", "0"]
    page.get_by_role("button", name="Earlier").click()
    assert rows.last.inner_text().split() == ["is_a"]


def test_the_viewer_works_by_keyboard(tab, saved, patterns):
    page = tab.open(saved / "report.html")
    page.locator("select[name=scale]").focus()
    for key in ("Tab", "ArrowRight", "Tab", *["ArrowLeft"] * 7, *["ArrowUp"] * 5):
        page.keyboard.press(key)
    weight = patterns(2, 3, 7)[1, 2, 1, 0]
    assert page.locator(".readout b").all_inner_texts() == [
        "“b”",
        "“a”",
        f"{weight:.4f}",
        "1.0000",
        f"{weight - 1:.4f}",
    ]


def test_the_hovered_value_is_the_models(tab, tmp_path):
    import torch

    from lemmalens.models.presets import gpt2_for

    task = MarkovStream(states=3, length=11)
    model = gpt2_for(task, layers=2, width=24, heads=3)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 4
    tokens = torch.as_tensor(task.sample(1, np.random.default_rng(0)).inputs)
    _, cache = model.run_with_cache(tokens)
    weights = torch.stack([cache[f"blocks.{layer}.attn.hook_pattern"][0] for layer in range(2)])
    view = AttentionView("Heads", "", [AttentionPrompt("p", tokens[0], weights)])
    page = tab.open(Report("T", "?").add("S", view).save(tmp_path))
    for layer, head, query, key in ((0, 0, 0, 0), (0, 2, 9, 4), (1, 0, 5, 3), (1, 1, 3, 5)):
        choose(tab, layer=layer, head=head)
        assert hover(page, query, key, 11, 11) == f"{weights[layer, head, query, key]:.4f}"


def test_144_heads_on_long_prompts_fit_in_10_mb(tab, tmp_path, patterns):
    # Diffuse random attention, which packs worse than a trained model's.
    weights = [patterns(12, 12, length, length) for length in (128, 128 - 1, 64)]
    prompts = [AttentionPrompt(f"p{n}", range(one.shape[-1]), one) for n, one in enumerate(weights)]
    path = Report("T", "?").add("S", AttentionView("Heads", "", prompts)).save(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 10e6
    page = tab.open(path, width=390)
    assert not tab.scrolls_sideways
    choose(tab, prompt="p1", layer=11, head=7)
    assert hover(page, 100, 41, 127, 127) == f"{weights[1][11, 7, 100, 41]:.3f}"


def test_nothing_scrolls_sideways_on_a_phone_and_panels_stack(tab, saved):
    page = tab.open(saved / "report.html", width=390)
    assert not tab.scrolls_sideways
    first, second = (tile.bounding_box() for tile in page.locator(".of-heatmaps svg[role=img]").all())
    assert second["y"] >= first["y"] + first["height"] - 1
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


def test_awkward_labels_stay_text(tab, awkward):
    folder, labels = awkward
    page = tab.open(folder / "report.html", width=390)
    assert not tab.scrolls_sideways
    assert page.locator("img[onerror]").count() == 0
    assert page.locator("h1").text_content() == " ".join(labels)
    assert page.locator(".tokens span").all_text_contents()[: len(labels)] == labels
    assert page.locator(".of-table th").all_text_contents()[: len(labels)] == labels


def test_the_example_notebook_runs_and_shows_a_working_viewer(tab, tmp_path):
    notebook = nbformat.read(Path(__file__).parents[2] / "examples/report.ipynb", 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert Report.load(tmp_path / "runs/notebook").claim("sharp-head").verdict == "measured"
    host = tmp_path / "host.html"
    host.write_text('<meta charset="utf-8">' + notebook.cells[-1].outputs[-1].data["text/html"])
    frame = tab.open(host).frame_locator("iframe")
    frame.locator(".claims a").click()
    expect(frame.locator("[data-panel=model] .name")).to_have_text("Head 0.4: sharpness 8")
    before = picture(frame)
    frame.locator("select[name=head]").select_option("0")
    assert picture(frame) != before
