from argparse import Namespace
from unittest.mock import Mock

import pytest

from benchmarks import compare


@pytest.mark.parametrize("rows", [["sdxl:64x64", "sdxl+int8:64x64"], ["sdxl+int8:64x64"]])
def test_an_int8_row_shares_the_fp16_peer(monkeypatch, rows):
    def sdcli(*arguments):
        return {"device": "card", "steps": 1, "timings": {"sampling_s": 2 if "int8" in arguments else 3}}

    peer = Mock(side_effect=lambda _, work, mode, device: Mock(work=work, mode=mode, times=lambda: {mode: 4000}))
    monkeypatch.setattr(compare, "Peer", peer)
    monkeypatch.setattr(compare, "sdcli", sdcli)
    options = Namespace(rows=[*map(compare.parse_work, rows)], archs=["native"], peers=["compiled"], repeats=1)
    vars(options).update(device="cuda", peer_python="", warm_up_limit=60, save=None)

    _, times, complete = compare.measure(options)

    assert [call.args[1].network for call in peer.call_args_list] == ["sdxl"] and complete
    assert times["SDXL step in INT8, 64x64"] == {"compiled": 4000, "sdcli": 2000}
