"""Has ATOM's own config code say how it would take each of a checkpoint's layers.

    python in_atom.py ATOM_CHECKOUT FOLDER CLASS_FILE CLASS < names.json

ATOM's models need AITER and a GPU, so only the two tables of names that its class holds are read from that file.
"""

import ast
import enum
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from stand_in_packages import stand_in_for

checkout, folder, class_file, class_name = sys.argv[1:]
sys.path.insert(0, checkout)
stand_in_for({"aiter", "zmq"}, "0")

import aiter.utility.dtypes  # noqa: E402

aiter.QuantType = enum.Enum("QuantType", "No per_Tensor per_Token per_1x32 per_1x128")
aiter.utility.dtypes.d_dtypes = {"fp8": torch.float8_e4m3fn, "fp4x2": torch.float4_e2m1fn_x2, "i8": torch.int8}

from atom.config import QuantizationConfig  # noqa: E402


def tables_of_the_class():
    module = ast.parse(Path(checkout, "atom/models", class_file).read_text())
    [its_class] = [node for node in module.body if getattr(node, "name", None) == class_name]
    values = {
        node.targets[0].id: node.value for node in (*module.body, *its_class.body) if isinstance(node, ast.Assign)
    }
    tables = {}
    for key in ("packed_modules_mapping", "quant_exclude_name_mapping"):
        value = values.get(key, ast.Dict([], []))
        tables[key] = ast.literal_eval(values[value.id] if isinstance(value, ast.Name) else value)
    return tables


saved = json.loads(Path(folder, "config.json").read_text())
config = SimpleNamespace(**saved | saved.get("text_config", {}))
parsed = QuantizationConfig(config)
parsed.remap_layer_name(config, **tables_of_the_class())
answer = {}
for name in json.load(sys.stdin):
    found = parsed.get_layer_quant_config(name, check_children=name.endswith(".experts"))
    answer[name] = [found.quant_type.name, str(found.quant_dtype).removeprefix("torch."), found.is_dynamic]
print(json.dumps(answer))
