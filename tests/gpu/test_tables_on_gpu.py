"""Tables that stay on the drive, beside a simulated accelerator."""

from support.replies import replies
from support.tables import embed_by_table


def test_each_replay_of_a_graph_has_its_own_rows(tiny_folder, simulate, monkeypatch):
    expected, device = replies(tiny_folder, max_model_len=640)[0], simulate()
    embed_by_table(monkeypatch)
    assert replies(tiny_folder, max_model_len=640, device="cuda", placement="gpu")[0] == expected
    assert device.replays > 0
