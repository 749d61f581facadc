"""The Python interface."""

import pytest

import hyperquant


@pytest.mark.slow
def test_the_python_function(model, text, tmp_path):
    result = hyperquant.run("ptpc_int8", "MI210", model=model(), output_dir=tmp_path / "run", overrides=text)
    assert result == hyperquant.Result.model_validate_json((tmp_path / "run/result.json").read_bytes())
    with pytest.raises(hyperquant.RequestError) as raised:
        hyperquant.run("fp8", "mi210", model=model())
    assert (raised.value.exit_code, raised.value.problems[0].where) == (2, "recipe.scheme")
