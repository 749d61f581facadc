"""The table of model families, for the terminal and for the manual."""

from hyperquant.model.family import Family, families

FAMILY_COLUMNS = ["Family", "model_type", "Smoothing", "Rotation", "Checked on"]
HOW_CHECKED = (
    "Each family is checked against transformers on a tiny model with random weights, and on any released model that "
    "is named. A model of another type still runs, with a warning that its layers' roles are guessed."
)


def by_title() -> list[Family]:
    """Every family, in the alphabetical order of its title."""
    return sorted(families().values(), key=lambda family: family.title.casefold())


def family_rows() -> list[list[object]]:
    """A row of FAMILY_COLUMNS for each family."""
    rows: list[list[object]] = []
    for family in by_title():
        smoothing = "yes"
        if family.not_smoothed:
            smoothing = "in part"
        checked_on = ", ".join(["a tiny model", *family.checked_on])
        rows.append([family.title, ", ".join(family.model_types), smoothing, _rotation(family), checked_on])
    return rows


def _rotation(family: Family) -> str:
    if family.no_rotation:
        return "no"
    if family.no_rotation_with:
        return "some models"
    return "yes"
