import numpy as np
import pytest

import tunix_like as tl


def test_sequences_in_one_batch_do_not_see_each_other(loaded):
    first, second, single = tl.log_probs(loaded[0], [[5, 6, 7], [8, 9], [4]])
    assert (len(first), len(second), len(single)) == (2, 1, 0)
    np.testing.assert_allclose(
        tl.log_probs(loaded[0], [[50, 60, 70], [8, 9]])[1], second, atol=1e-6
    )
    assert tl.log_probs(loaded[0], [[4]])[0].shape == (0,)


def test_a_padding_id_inside_a_sequence_is_attended_to(loaded):
    for padding in (0, loaded[1].pad_token_id):
        with_it, without = tl.log_probs(loaded[0], [[5, padding, 7, 8], [5, 7, 8]])
        assert abs(with_it[-1] - without[-1]) > 1e-3


@pytest.mark.parametrize("ids", [[], [5, 272], [-1, 5]])
def test_bad_ids_are_refused(loaded, ids):
    with pytest.raises(tl.UserError, match="Sequence 2"):
        tl.log_probs(loaded[0], [[5, 6], ids])
