import pytest
import torch

from openmmfalcon.inference.moves import crossed


@pytest.mark.parametrize("count", [2, 7, 384])
def test_a_crossing_trades_neighbouring_torsions_within_pairs_and_undoes_itself(count):
    torsions = torch.rand(9, count, generator=torch.Generator().manual_seed(count))
    neighbours = (torch.arange(9)[:, None] + torch.arange(4)) % 9
    new, pairs = crossed(torsions, neighbours, torch.Generator().manual_seed(0))
    sizes = pairs.bincount()[pairs]
    assert sizes.max() == 2 and (sizes == 1).sum() == count % 2
    totals = [torch.zeros_like(torsions).index_add_(1, pairs, each) for each in (torsions, new)]
    assert totals[0].equal(totals[1])
    changed = (new != torsions)[:, sizes == 2]
    assert set(changed.sum(0).tolist()) <= {2, 3, 4}
    assert ((changed & ~changed.roll(1, 0)).sum(0) == 1).all()
    assert crossed(new, neighbours, torch.Generator().manual_seed(0))[0].equal(torsions)
