"""What was released keeps working. After adding to the surface, run `python -m scripts.reference --pin`."""

import json

from scripts import reference

PINNED = json.loads(reference.PINNED.read_text())


def members(surface):
    return {
        (group, name, member) for group in surface for name in surface[group] for member in ["", *surface[group][name]]
    }


def test_no_released_name_flag_or_parameter_is_gone():
    assert members(PINNED) - members(reference.surface()) == set()


def test_nothing_is_public_by_accident():
    assert members(reference.surface()) - members(PINNED) == set()


def test_positional_parameters_keep_their_places():
    for name, value in reference.callables():
        positional = [each.name for each in reference.parameters(value) if each.kind <= each.POSITIONAL_OR_KEYWORD]
        assert positional == [each for each in PINNED["python"][name] if each in positional], name


def test_every_command_takes_json():
    assert [path for path, flags in reference.surface()["commands"].items() if "--json" not in flags] == []


def test_the_reference_page_is_current():
    assert reference.PAGE.read_text() == reference.page()
