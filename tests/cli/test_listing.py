"""`hyperquant list`."""

from pathlib import Path


def test_list_shows_recipes_and_gpus_and_keeps_descriptions_inert(cli):
    Path("recipes").mkdir()
    Path("recipes/mine.yaml").write_text('scheme: fp8\ndescription: "[red]x[/bold] \\e[2J"')
    Path("recipes/broken.yaml").write_text("scheme: [")
    done = cli("list")
    assert done.code == 0
    for expected in ("granite_fp8", "mine (yours)", "[red]x[/bold]", "not valid YAML", "mi355x", "gfx950"):
        assert expected in done.out
    assert "\x1b" not in done.out


def test_list_models_shows_the_families(cli):
    done = cli("list", "models")
    assert done.code == 0
    for expected in (
        "gpt_oss",
        "deepseek_v4",
        "a tiny model",
        "log-probabilities",
        "matching only",
        "sparse attention",
    ):
        assert expected in done.out
    assert cli("list", "modles").code == 2
