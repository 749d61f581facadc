"""The table of model families, for the terminal and for the manual."""

from hyperquant.model.family import Family, families

FAMILY_COLUMNS = ["Family", "model_type", "Smoothing", "Rotation", "Checked on", "In vLLM"]
ENGINE_GAP_COLUMNS = ["Family", "In vLLM", "Why"]
_DEPTH_TITLES = {"log-probabilities": "log-probabilities", "matching": "matching only", "none": "not checked"}
HOW_CHECKED = (
    "Each family is checked against transformers on a tiny model with random weights, and on any released model that "
    "is named. In vLLM, matching means that each module gets the scheme that was written and each tensor a parameter; "
    "log-probabilities means that, beyond this, an export predicts there what hyperquant measured. "
    "A model of another type still runs, with a warning that its layers' roles are guessed."
)


def by_title() -> list[Family]:
    """Every family, in the alphabetical order of its title."""
    return sorted(families().values(), key=lambda family: family.title.casefold())


def family_rows() -> list[list[object]]:
    """A row of FAMILY_COLUMNS for each family."""
    rows: list[list[object]] = []
    for family in by_title():
        smoothing = "in part" if family.not_smoothed else "yes"
        checked_on = ", ".join(["a tiny model", *family.checked_on])
        in_vllm = _DEPTH_TITLES[family.checked_in_vllm.depth]
        rows.append([family.title, ", ".join(family.model_types), smoothing, _rotation(family), checked_on, in_vllm])
    return rows


def engine_gap_rows() -> list[list[object]]:
    """A row of ENGINE_GAP_COLUMNS for each family whose log-probabilities are not compared in vLLM."""
    gaps = [family for family in by_title() if family.checked_in_vllm.depth != "log-probabilities"]
    return [[family.title, _DEPTH_TITLES[family.checked_in_vllm.depth], family.checked_in_vllm.why] for family in gaps]


def _rotation(family: Family) -> str:
    if family.no_rotation:
        return "no"
    return "some models" if family.no_rotation_with else "yes"
