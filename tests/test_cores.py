import pytest
import torch

from medpriv.support.cores import map_on_cores


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_workers_keep_the_order_and_give_back_the_cores(workers):
    before, weight = torch.get_num_threads(), torch.tensor(2.0, requires_grad=True)
    torch.set_num_threads(6)
    try:
        results = map_on_cores(lambda item: weight * item, range(7), workers)
        assert torch.get_num_threads() == 6
    finally:
        torch.set_num_threads(before)
    assert [float(each) for each in results] == [0, 2, 4, 6, 8, 10, 12]
    assert not any(each.requires_grad for each in results)


def test_a_workers_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        map_on_cores(lambda item: 1 / item, [1, 0, 2], 2)
