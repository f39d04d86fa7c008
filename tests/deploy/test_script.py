import builtins
import symtable

import pytest

from semidet.deploy.script import generate_builder_source
from semidet.modeling import DetectorSpec
from semidet.modeling.families import FAMILIES
from semidet.utils.rgb import to_rgb


def find_global_references(table):
    names = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    return names.union(*map(find_global_references, table.get_children()))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "fields", [{}, {"backbone": "tiny"}, {"backbone": "convnext_tiny"}, {"stock": "any"}]
)
def test_script_defines_every_global_that_it_references(family, fields):
    source = generate_builder_source(DetectorSpec(num_classes=2, family=family, **fields), to_rgb)
    namespace = {"__name__": __name__}
    exec(source, namespace)
    references = find_global_references(symtable.symtable(source, "model.py", "exec"))
    assert {name for name in references if not name.startswith("__")} <= {*namespace, *dir(builtins)}
    assert "from semidet" not in source


def test_family_names_stored_in_model_files_stay_registered():
    assert FAMILIES.keys() >= {"faster_rcnn", "fcos", "retinanet", "ssd"}
