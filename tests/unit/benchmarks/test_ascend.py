import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.ascend import measure, report
from benchmarks.ascend.board import Board
from benchmarks.ascend.cases import CASES, Load
from benchmarks.ascend.contenders import OURS, PEERS
from benchmarks.ascend.costs import HOST_BYTES_PER_SECOND, LINKS, RUN_BYTES
from benchmarks.ascend.deployment import Run
from benchmarks.ascend.engines import pattern
from benchmarks.ascend.engines.process import Failed, Remote, TooSlow
from benchmarks.ascend.hits import measure as hits

NEW, OLD, _ = LINKS


def run_of(ms, cpu=1.0):
    return Run(ms, cpu, 0.5, 7, ms, 64, 0.0)


def cell(requests=1, link=NEW, **runs):
    return measure.Cell(CASES[1], link, Load(requests, fragmented=True, pace=0.004), **runs)


@pytest.mark.parametrize("link", LINKS, ids=lambda link: link.name)
def test_a_link_gives_back_its_published_speeds(link):
    for size, speed in zip(RUN_BYTES, link.speeds, strict=True):
        assert (128 << 20) / link.seconds([size] * ((128 << 20) // size)) == pytest.approx(speed * 1e9)


def test_runs_beyond_the_table_have_the_cost_of_its_first_and_the_speed_of_its_last():
    assert OLD.seconds([256] * 10) == pytest.approx(10 * OLD.seconds([16 << 10]))
    assert OLD.seconds([1 << 30]) == pytest.approx(OLD.wire_seconds(1 << 30))
    assert OLD.seconds([]) == 0


def test_the_cases_have_the_bytes_of_the_real_models():
    whole_qwen = 64 * 2 * 8 * 128 * 2
    assert [case.token_bytes for case in CASES[:4]] == [61 * 576 * 2, whole_qwen // 4, whole_qwen // 8, whole_qwen // 4]
    assert CASES[5].request_bytes(1) == 10 * 2 * 256 * 2 + 30 * (32 * 128 * 128 * 4 + 3 * 8192 * 2) // 2


def test_transfers_of_two_processes_take_turns_on_the_link():
    board, lengths = Board(), np.array([32 << 10] * 1000)
    board.begin(OLD)
    other, seconds = Remote(lambda _: board), OLD.seconds(lengths)
    try:
        other.send("carry", lengths, 100.0)
        assert other.receive(60) == pytest.approx(100 + seconds)
    finally:
        other.close()
    assert board.carry(lengths, 100.0) == pytest.approx(100 + 2 * seconds)
    assert board.carry(lengths, 200.0) == pytest.approx(200 + seconds)
    assert board.state.bytes == 3 * lengths.sum()


def test_waiting_for_one_process_ends_when_another_fails():
    silent, failing = Remote(lambda _: None), Remote(lambda _: 1 / 0)
    try:
        with pytest.raises(TooSlow):
            silent.receive(0)
        with pytest.raises(Failed, match="ZeroDivisionError"):
            silent.receive(60, watching=[failing])
    finally:
        silent.close()
        failing.close()


def test_each_measure_is_held_against_the_peer_that_is_best_at_it():
    whole = {"ours": run_of(20), "v2-pull": run_of(25), "v2-layerwise": run_of(30)}
    paced = {"ours": run_of(1, cpu=9), "v2-pull": run_of(25), "v2-layerwise": run_of(2)}
    row = report.row(cell(whole=whole, paced=paced))
    assert (row["ours_ms"], row["peer_ms"], row["peer"]) == (20, 25, "v2-pull")
    assert (row["ours_exposed_ms"], row["peer_exposed_ms"], row["peer_exposed"]) == (1, 2, "v2-layerwise")
    assert row["ours_host_cpu_ms"] == 9
    assert row["wire_ms"] == pytest.approx((512 << 20) / 23.7e6, abs=0.01)
    assert "| 20.0 / 25.0 | v2-pull, v2-layerwise | 1.0 / 2.0 |" in report.markdown([row])


def test_a_contender_that_failed_has_a_reason_and_no_figure():
    row = report.row(cell(errors={"ours": "wrong bytes"}))
    assert row["ours_ms"] is row["peer_ms"] is None
    assert "wrong bytes" in report.markdown([row])


@pytest.fixture
def deployments(monkeypatch):
    """Stand-ins that note their loads, and fail the check if `wrong` is set."""
    made = SimpleNamespace(loads=[], wrong=False)

    def deploy(*_):
        made.loads.append(loads := [])

        def run(load, link, limit):
            loads.append(load)
            if made.wrong and load.moves_bytes:
                raise Failed("wrong bytes")
            return run_of(5)

        return SimpleNamespace(run=run, close=lambda: None)

    monkeypatch.setattr(measure, "Deployment", deploy)
    return made


@pytest.mark.parametrize(("contender", "starts"), [(OURS, 2), (PEERS[0], 1)])
def test_only_our_engines_start_anew_for_another_link_and_all_are_checked_first(deployments, contender, starts):
    cells = [cell(link=NEW), cell(link=OLD)]
    measure.Entrant(contender, None, repeats=1, limit=10).measure(cells)
    assert [loads[0].moves_bytes for loads in deployments.loads] == [True] * starts
    assert all(contender.name in each.whole and contender.name in each.paced for each in cells)


@pytest.mark.parametrize(("rival_ms", "is_run"), [(70, False), (90, True)])
def test_a_peer_is_left_out_only_where_the_link_alone_rules_it_out(deployments, rival_ms, is_run):
    cells = [cell(), cell(requests=16, whole={"rival": run_of(rival_ms)})]
    measure.Entrant(PEERS[0], None, repeats=1, limit=10).measure(cells)
    assert (PEERS[0].name in cells[1].whole) == is_run


def test_a_contender_that_moves_wrong_bytes_is_not_timed(deployments):
    deployments.wrong, cells = True, [cell(), cell(requests=16)]
    measure.Entrant(OURS, None, repeats=1, limit=10).measure(cells)
    assert [(each.whole, each.errors) for each in cells] == [({}, {"ours": "wrong bytes"})] * 2


@pytest.mark.emulated
def test_the_check_sees_heads_that_changed_places():
    request = SimpleNamespace(prompt_token_ids=list(range(200)), block_ids=([3, 1],))
    tensor = torch.zeros(4, 128, 2, 8, dtype=torch.bfloat16)
    pattern.write(places := {"layer": pattern.Place([tensor])}, request)
    pattern.check(places, request)
    with pytest.raises(Failed):
        pattern.check({"layer": pattern.Place([tensor.flip(2)])}, request)


@pytest.mark.emulated
def test_the_command_moves_the_right_bytes_and_charges_for_them():
    cell = "--case qwen3-32b-tp8to4 --link a2-roce-comm --cache fragmented --requests 1 --layers 2"
    flags = f"{cell} --only ours v1-pull --repeats 1 --limit 300 --json".split()
    command = [sys.executable, "-m", "benchmarks.ascend", *flags]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert result.returncode == 0, result.stderr
    (row,) = json.loads(result.stdout)
    assert not row["errors"]
    peer = row["runs"]["whole"]["v1-pull"]
    assert peer["link_runs"] == 2 * 2 * 2 * 64  # Ranks, layers, K and V, blocks.
    assert peer["device_tasks"] == 2  # It uploads the block ids, and reorders.
    assert row["runs"]["whole"]["ours"]["link_ms"] >= 0.99 * row["wire_ms"]


@pytest.mark.full
@pytest.mark.emulated
def test_our_converting_routes_pass_the_check():
    cells = f"--case {' '.join(case.name for case in CASES[4:])} --link a2-roce-comm --cache fragmented --requests 1"
    command = [sys.executable, "-m", "benchmarks.ascend", *f"{cells} --layers 4 --only ours --limit 300 --json".split()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert result.returncode == 0, result.stderr
    assert [row["ours_ms"] >= 0.99 * row["wire_ms"] for row in json.loads(result.stdout)] == [True] * 3


def test_a_hit_is_held_against_the_faster_peer_and_a_failed_store_has_no_figure():
    def runs(**tiers):
        return {tier: dataclasses.asdict(run_of(ms)) for tier, ms in tiers.items()}

    row = {"case": "c", "link": "l", "wire_ms": 1, "errors": {}}
    peers = {"store": runs(pool=30), "store-async": runs(pool=25)}
    both = row | {"runs": peers | {"ours": runs(pool=40, host=20)}}
    table = hits.markdown([both, row | {"runs": peers, "errors": {"ours": "wrong bytes"}}])
    assert "| 40.0 / 25.0 | store-async | 20.0 |" in table
    assert "| - / 25.0 | store-async | - |" in table
    assert "- ours, c: wrong bytes" in table


@pytest.mark.full
@pytest.mark.emulated
def test_hits_bring_the_right_bytes_and_are_charged_for_them():
    cells = "--case qwen3-32b-tp4 --link a2-roce-comm a3-fabric"
    command = [sys.executable, "-m", "benchmarks.ascend.hits", *f"{cells} --layers 2 --repeats 1 --json".split()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert result.returncode == 0, result.stderr
    for row in json.loads(result.stdout):
        assert (sorted(row["runs"]), row["errors"]) == (["ours", "store", "store-async"], {})
        for tiers in row["runs"].values():
            assert tiers["pool"]["ms"] >= tiers["pool"]["link_ms"] >= 0.99 * row["wire_ms"]
        host = row["runs"]["ours"]["host"]
        assert host["link_runs"] == 0
        assert host["ms"] >= 1000 * 8192 * 2 * 1024 / HOST_BYTES_PER_SECOND
