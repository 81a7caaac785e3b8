import pytest
from torch import nn

from workbench import WorkbenchError, save_shapes


@pytest.mark.parametrize("theirs", ["torch>=2.9\n", "weight: [2, 4]\nbias: [2]\n"])
def test_a_file_that_someone_typed_is_replaced_only_with_overwrite(tmp_path, theirs):
    path = tmp_path / "shapes.txt"
    path.write_text(theirs)
    with pytest.raises(WorkbenchError, match="overwrite=True"):
        save_shapes(nn.Linear(4, 2), path)
    assert path.read_text() == theirs
    save_shapes(nn.Linear(4, 2), path, overwrite=True)
    assert save_shapes(nn.Linear(4, 3), path).read_text() == "weight:[3, 4]***bias:[3]"
