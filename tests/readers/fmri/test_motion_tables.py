"""A motion table's rows must stay in step with the volumes."""

import numpy as np
import pytest

from hpcpm import InputError
from hpcpm.readers.fmri.motion_tables import read_displacement


@pytest.mark.parametrize(
    "text",
    [
        "rot_x\tframewise_displacement\n0\tn/a\n\n0\t0.2\n \n0\t0.7\n\t\n\n",
        "framewise_displacement\n\n0.2\n0.7\n\n",
    ],
)
def test_an_empty_line_is_a_volume_only_as_a_lone_columns_cell(text, tmp_path):
    (path := tmp_path / "sub-1_motion.tsv").write_text(text)
    np.testing.assert_array_equal(read_displacement(path), [np.nan, 0.2, 0.7])


def test_a_row_of_totals_is_no_volume(tmp_path):
    (path := tmp_path / "sub-1_motion.tsv").write_text("x\tframewise_displacement\n0\t1\nTotal\t1")
    with pytest.raises(InputError, match="'Total'"):
        read_displacement(path)
