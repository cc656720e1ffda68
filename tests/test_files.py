import pytest

from mlplab.errors import RunError
from mlplab.files import write_output

SIGNATURE = "# mlplab table"


@pytest.mark.parametrize("content", ["", f"{SIGNATURE}\nold"])
def test_empty_file_or_earlier_output_is_replaced(content, tmp_path):
    path = tmp_path / "table.md"
    path.write_text(content)

    with write_output(path, SIGNATURE) as temporary:
        temporary.write_text("new")
    assert path.read_text() == "new"


@pytest.mark.parametrize("signature", [SIGNATURE, "", lambda path: False])
def test_file_without_the_signature_is_kept(signature, tmp_path):
    path = tmp_path / "table.md"
    path.write_text("notes")

    with pytest.raises(RunError, match="exists"), write_output(path, signature) as temporary:
        temporary.write_text("new")
    assert path.read_text() == "notes"
